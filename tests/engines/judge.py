"""Judges an engine's tokens by transformers in float32, which is fed those same tokens.

The bounds come from a control: transformers in the engine's dtype, with its activations rounded as the checkpoint asks.
"""

import contextlib
import sys
from typing import NamedTuple
from unittest import mock

import torch
import transformers

from tests.engines import checkpoints

NEW_TOKENS, TOP_K = 40, 5


def rounds_of_prompts():
    """Lengths lie on both sides of a page and of a prefill's chunk. The second round shares the first's prefixes."""
    generator = torch.Generator().manual_seed(1)

    def draw(count):
        return torch.randint(2, checkpoints.VOCABULARY, (count,), generator=generator).tolist()

    first = [draw(count) for count in (1, 17, 255, 600)]
    return [first, [first[1] + draw(3), first[2][:100] + draw(300), first[3][:530] + draw(9), first[3]]]


class Errors(NamedTuple):
    wrong_tokens: int
    logprob: float
    """The mean error in the log-probabilities of the engine's tokens."""


class _RoundedActivations(torch.overrides.TorchFunctionMode):
    def __init__(self, name):
        super().__init__()
        self._name = name

    def __torch_function__(self, function, types, arguments=(), options=None):
        unquantized = checkpoints.VOCABULARY, checkpoints.EXPERTS
        if function is torch.nn.functional.linear and len(arguments[1]) not in unquantized:
            arguments = checkpoints.rounded_as_tokens(arguments[0], self._name), *arguments[1:]
        return function(*arguments, **options or {})


def _with_fp8_cache(model):
    source = sys.modules[type(model).__module__]
    attend = source.eager_attention_forward

    def attend_to_rounded(module, q, k, v, *others, **options):
        return attend(module, q, *(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (k, v)), *others, **options)

    return mock.patch.object(source, "eager_attention_forward", attend_to_rounded)


def load(folder, dtype, device):
    options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder / "plain", **options).to(device)


@torch.no_grad()
def _logprobs(model, prompts, answers):
    texts = [prompt + answer["tokens"][:-1] for prompt, answer in zip(prompts, answers, strict=True)]
    logits = [model(torch.tensor([text], device=model.device)).logits[0, -NEW_TOKENS:] for text in texts]
    return torch.cat(logits).float().log_softmax(-1).cpu()


def assert_right(folder, name, prompts, answers, device, has_fp8_cache=False, dtype="bfloat16"):
    assert [len(answer["tokens"]) for answer in answers] == [NEW_TOKENS] * len(prompts)
    tokens, logprobs = (torch.tensor([answer[key] for answer in answers]).flatten() for key in ("tokens", "logprobs"))
    exact = _logprobs(load(folder, torch.float32, device), prompts, answers)
    control = load(folder, getattr(torch, dtype), device)
    with _RoundedActivations(name), _with_fp8_cache(control) if has_fp8_cache else contextlib.nullcontext():
        rounded = _logprobs(control, prompts, answers)

    def errors(chosen, values):
        distance = values - exact.take_along_dim(tokens[:, None], 1)[:, 0]
        return Errors(int((chosen != exact.argmax(1)).sum()), float(distance.abs().mean()))

    found = errors(tokens, logprobs)
    allowed = errors(rounded.argmax(1), rounded.take_along_dim(tokens[:, None], 1)[:, 0])
    print(f"Of {len(tokens)} tokens: the engine has {found}, and the control {allowed}")
    assert len(set(tokens.tolist())) > len(tokens) // 4, "the model repeats itself, which would hide a fault"
    # A count of near ties that fell the other way is noisy, and the mean error is not.
    assert found.wrong_tokens <= 2 * allowed.wrong_tokens + 8
    assert found.logprob <= 1.5 * allowed.logprob


def assert_sampled(folder, prompts, answers, device):
    """That the tokens were drawn among the `TOP_K` best. Rounding may swap the last of those for the next."""
    exact = _logprobs(load(folder, torch.float32, device), prompts, answers)
    tokens = torch.tensor([answer["tokens"] for answer in answers]).view(-1, 1)
    found, best = exact.take_along_dim(tokens, 1)[:, 0], exact.topk(TOP_K).values
    assert (found > best[:, -1] - 0.1).all()
    assert 0.2 < (found == best[:, 0]).float().mean() < 0.7
