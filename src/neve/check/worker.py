"""Runs cases on the GPU. It has a process of its own, as a kernel that faults leaves CUDA unusable."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from neve.build.errors import BuildError, UnsupportedError
from neve.check.messages import Case, Compiled, Message, Outcome, Started
from neve.check.samples import CHECKED_SAMPLES
from neve.check.samples.draws import Tensors
from neve.runtime.rehearsal import rehearse
from neve.runtime.tensors import DTYPES

# Few tokens and many take different kernels.
_TOKEN_COUNTS = (7, 300)


def run_cases(cases: Sequence[Case], send: Callable[[Message], None]) -> None:
    """Returns early after a case that raised, since it may have spoilt the process."""
    current = cases[0]

    def start(case: Case) -> None:
        nonlocal current
        send(Started(current := case))

    def run_all() -> None:
        for case in cases:
            start(case)
            with contextlib.suppress(UnsupportedError):
                for tokens in _TOKEN_COUNTS:
                    _run(case, tokens, "cuda")

    try:
        # A module that cannot be built is met again below, by the cases that need it.
        with contextlib.suppress(BuildError):
            rehearse(run_all, lambda done, needed: send(Compiled(done, needed)))
        for case in cases:
            start(case)
            send(_judge(case))
    except Exception as error:  # A kernel's fault comes from torch, as any of several types.
        send(Outcome(current, "failed", f"{type(error).__name__}: {error}"))


def _judge(case: Case) -> Outcome:
    for tokens in _TOKEN_COUNTS:
        try:
            results = _run(case, tokens, "cuda")
        except UnsupportedError as reason:
            return Outcome(case, "refused", str(reason))
        except BuildError as error:
            return Outcome(case, "failed", str(error))
        try:
            CHECKED_SAMPLES[case.sample].assert_agree(results, _run(case, tokens, "cpu"))
        except AssertionError as difference:
            return Outcome(case, "failed", f"with {tokens} tokens it differs from the reference: {difference}")
    return Outcome(case, "passed")


def _run(case: Case, tokens: int, device: str) -> tuple[Tensor, ...]:
    results = CHECKED_SAMPLES[case.sample].run(
        {name: x.to(device, copy=True) for name, x in _draw(case, tokens).items()}
    )
    torch.cuda.synchronize()
    return results


@functools.cache
def _draw(case: Case, tokens: int) -> Tensors:
    return CHECKED_SAMPLES[case.sample].arguments("cpu", tokens, dtype=DTYPES[case.dtype])
