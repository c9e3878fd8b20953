"""Runs transformers models token by token, and stands in for CUDA graphs on the CPU."""

import contextlib
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from neve.runtime.operator import Operator


class Recording(TorchDispatchMode):
    """Like a graph it replays operators on the very same tensors, and no Python. Like one it cannot read values."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        reads_values = torch.Tag.data_dependent_output in function.tags or function is torch.ops.aten.nonzero.default
        if reads_values:
            raise RuntimeError(f"{function} would wait for the GPU")
        results = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.calls.append((function, args, kwargs or {}, results))
        return results

    def replay(self):
        for function, args, kwargs, results in self.calls:
            for recorded, new in zip(tree_leaves(results), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(new, torch.Tensor) and new.data_ptr() != recorded.data_ptr():
                    recorded.copy_(new)


def _tolist_of_references(x):
    """It is no operator. Within one, such as neve's references, the mode is off."""
    if _get_current_dispatch_mode() is not None:
        raise RuntimeError("tolist would wait for the GPU")
    return torch._C.TensorBase.tolist(x)


@contextlib.contextmanager
def counted_steps(frozen=True):
    """Counts the steps that are recorded and replayed. If `frozen`, those on the CPU are replayed as a graph is."""
    from neve.transformers.decoding import step

    counts, record = Counter(), step.record

    def counting(run, cache, device):
        recording, results = Recording(), []

        def recorded():
            with recording, mock.patch.object(torch.Tensor, "tolist", _tolist_of_references):
                results.append(run())

        is_simulated = frozen and device.type == "cpu"
        try:
            replay = record(recorded if is_simulated else run, cache, device)
        except Exception as error:
            counts[f"refused: {error}"] += 1
            raise
        counts["recorded"] += 1

        def counted():
            counts["replayed"] += 1
            return (recording.replay(), results[0])[1] if is_simulated else replay()

        return counted

    with mock.patch.object(step, "record", counting):
        yield counts


@contextlib.contextmanager
def counted_operators():
    counts, call = Counter(), Operator.__call__
    with mock.patch.object(Operator, "__call__", lambda own, record: counts.update([own.name]) or call(own, record)):
        yield counts


@torch.no_grad()
def decoded_logits(model, tokens, prompt_length, padding=None):
    """`[batch, steps, vocabulary]`, after the prompt and after each later token, which `generate` must choose."""
    tokens = tokens.to(model.device)
    padding = torch.tensor(padding or [0] * len(tokens))[:, None]
    mask = (torch.arange(prompt_length) >= padding).long().to(model.device)

    def force(so_far, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, so_far.shape[1], None], 0.0)

    result = model.generate(
        tokens[:, :prompt_length], attention_mask=mask, max_new_tokens=tokens.shape[1] - prompt_length,
        do_sample=False, eos_token_id=None, logits_processor=[force], output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return torch.stack(result.logits, 1).float().cpu()
