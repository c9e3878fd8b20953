"""Times one case for neve and its peers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from neve.bench import attention, fused, gemm, indexer, model, moe, recurrent, rows, sampling
from neve.bench.attention_cases import AttentionCase
from neve.bench.cases import Case
from neve.bench.diffusion_cases import DiffusionCase
from neve.bench.engine_cases import EngineCase
from neve.bench.fused_cases import FusedCase
from neve.bench.gemm_cases import GemmCase
from neve.bench.indexer_cases import IndexerCase
from neve.bench.model_cases import ModelCase
from neve.bench.moe_cases import MoeCase
from neve.bench.peers import Adapter, Peer
from neve.bench.recurrent_cases import RecurrentCase
from neve.bench.row_cases import RowCase
from neve.bench.sampling_cases import SamplingCase
from neve.bench.timing import Call, Timer, input_sets, medians_in_turns, read_bandwidth

_FAMILIES = {
    AttentionCase: attention,
    IndexerCase: indexer,
    RowCase: rows,
    SamplingCase: sampling,
    GemmCase: gemm,
    MoeCase: moe,
    RecurrentCase: recurrent,
    FusedCase: fused,
    ModelCase: model,
}
# Loose enough for a peer that rounds its queries to FP8; it is there to catch a call that computes something else.
_AGREEMENT = 0.1


def measure(
    case: Case, peers: Mapping[str, Peer], left_out: Callable[[str, str], None], *, sustained: bool = False
) -> dict[str, float]:
    """Microseconds per call, by implementation. `left_out` hears of each peer that cannot serve the case."""
    assert not isinstance(case, EngineCase | DiffusionCase)
    family: Any = _FAMILIES[type(case)]

    def result_of(adapter: Adapter) -> torch.Tensor:
        """Calls the adapter on inputs of its own, as some calls change theirs."""
        torch.manual_seed(0)
        result = adapter(inputs := family.draw_inputs(case))()
        return (family.comparable(inputs, result) if family in (sampling, indexer) else result).float().flatten()

    ours = result_of(family.neve_call)
    sets = [family.draw_inputs(case) for _ in range(case.input_sets or input_sets(case.bytes))]
    # Only the tensor cores draw enough power to need a long rest.
    is_prompt = isinstance(case, ModelCase) or (isinstance(case, AttentionCase) and case.kind != "decode")
    rest_seconds = (
        0.15 if is_prompt or (isinstance(case, GemmCase | MoeCase | RecurrentCase) and case.tokens >= 128) else 0.02
    )

    def agreeing_timer(adapter: Adapter, eager: bool) -> Timer:
        difference = (result_of(adapter) - ours).norm() / ours.norm()
        if not difference < _AGREEMENT:
            raise ValueError(f"its result differs from neve's by {difference:.0%}")
        return _timer(adapter, sets, eager)

    timers = {"neve": _timer(family.neve_call, sets)}
    for name, peer in peers.items():
        tuned, refusals = [], []
        for tuning in peer.tunings if peer.serves(case) else ():
            try:
                tuned.append(agreeing_timer(functools.partial(peer.adapter, **tuning), peer.eager))
            except Exception as error:  # Peers refuse shapes with exceptions of every type.
                refusals.append(str(error).strip().partition("\n")[0] or type(error).__name__)
        if tuned:
            timers[name] = tuned[0] if len(tuned) == 1 else min(tuned, key=lambda own: own.microseconds(rest_seconds))
        elif refusals:
            left_out(name, refusals[0])
    if sustained:
        return {name: timer.sustained_microseconds() for name, timer in timers.items()}
    medians = medians_in_turns(timers, lambda timer, _: timer.microseconds(rest_seconds))
    if isinstance(case, ModelCase) and not case.vocabulary:
        medians["floor"] = case.bytes / read_bandwidth() / 1e3
    return medians


def _timer(adapter: Adapter, sets: list[Any], eager: bool = False) -> Timer:
    calls = [_after_plain_kernel(adapter(x)) if x.case.after_plain_kernel else adapter(x) for x in sets]
    case = sets[0].case
    eager = eager or (isinstance(case, AttentionCase) and case.kind == "backward")
    return Timer(calls, repeats=not isinstance(case, ModelCase), eager=eager)


def _after_plain_kernel(call: Call) -> Call:
    counter = torch.zeros(1, device="cuda")

    def both() -> torch.Tensor:
        counter.add_(1)
        return call()

    return both
