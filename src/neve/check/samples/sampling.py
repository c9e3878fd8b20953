"""Sample calls of sampling and speculation."""

import torch
from torch import Tensor

from neve.check.samples.draws import Tensors, integers, randn
from neve.check.samples.sample import Sample


def _filters(tokens: int) -> Tensors:
    return {
        "temperature": torch.rand(tokens) + 0.3,
        "top_k": integers(-40, 40, tokens),
        "top_p": torch.rand(tokens) + 0.3,
        "min_p": torch.rand(tokens) / 10 - 0.05,
    }


def _sampling_probs(tokens: int) -> Tensors:
    return {"logits": 3 * randn(tokens, 704), **_filters(tokens)}


def _sample(tokens: int) -> Tensors:
    return {**_sampling_probs(tokens), "seed": integers(0, 10**6, tokens), "position": integers(0, 99, tokens)}


def _penalize(tokens: int) -> Tensors:
    history = {
        "tokens": integers(0, 704, tokens, 90),
        "lens": integers(0, 91, tokens),
        "prompt_lens": integers(0, 91, tokens),
    }
    settings = {name: torch.rand(tokens) + 0.5 for name in ("repetition", "frequency", "presence")}
    sparse = {"bias_tokens": integers(0, 704, tokens, 5), "bias": randn(tokens, 5)}
    return {"logits": randn(tokens, 704), **history, **settings, **sparse}


def _top_logprobs(tokens: int) -> Tensors:
    return {"logits": 3 * randn(tokens, 704), "tokens": integers(0, 704, tokens)}


def _parents(tokens: int) -> Tensor:
    return (torch.rand(tokens, 5) * torch.arange(5)).int()


def _build_draft_tree(tokens: int) -> Tensors:
    return {"parents": _parents(tokens), "kv_lens": integers(5, 99, tokens)}


def _verify_draft(tokens: int) -> Tensors:
    logits = 3 * randn(tokens, 5, 144)
    logits[..., :3] += 8
    return {
        **_sample(tokens),
        "logits": logits,
        "draft_tokens": integers(0, 3, tokens, 5),
        "parents": _parents(tokens),
        "draft_probs": (logits + torch.randn(logits.shape)).softmax(-1),
    }


SAMPLES = [
    Sample("penalize_", _penalize, written=("logits",)),
    Sample("top_logprobs", _top_logprobs, constants={"n": 6}),
    Sample("sample", _sample),
    Sample("sampling_probs", _sampling_probs),
    Sample("build_draft_tree", _build_draft_tree),
    Sample("verify_draft", _verify_draft),
]
