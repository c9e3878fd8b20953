"""Times `generate` on an accelerated model beside transformers' own best: a static cache under `torch.compile`."""

import copy
import functools
import gc
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

import neve
from neve.bench.engine_cases import EngineCase
from neve.bench.generation_cases import CASES, CONFIGS
from neve.bench.timing import medians_in_turns

Generate = Callable[..., torch.Tensor]
_FREE_BYTES = 70 << 30


def obstacle() -> str | None:
    """Why the suite cannot run here, if it cannot."""
    if importlib.util.find_spec("transformers") is None:
        return "it needs transformers"
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < _FREE_BYTES:
        return f"its largest model needs {_FREE_BYTES >> 30} GiB of the GPU's memory"
    return None


def measure(*, with_stock: bool) -> Iterator[tuple[EngineCase, dict[str, float]]]:
    """Microseconds for each case's whole call, by implementation."""
    for name, cases in itertools.groupby(CASES, lambda case: case.model):
        models = build_models(CONFIGS[name])
        for case in cases:
            yield case, time_calls(case, warm_calls(case, *models, with_stock))
        del models
        torch.compiler.reset()
        gc.collect()


def build_models(settings: dict[str, Any], device: str = "cuda") -> tuple[Any, Any]:
    """An accelerated model and a stock one, which share their random weights."""
    import transformers

    torch.manual_seed(0)
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**settings)
        stock = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    # With small embeddings all tokens would come to look alike, and choose the same experts.
    torch.nn.init.normal_(stock.get_input_embeddings().weight)
    ours = copy.deepcopy(stock, {id(weight): weight for weight in stock.parameters()})
    neve.transformers.accelerate(ours)
    return ours, stock


def warm_calls(case: EngineCase, ours: Any, stock: Any, with_stock: bool) -> dict[str, Generate]:
    def enough(tokens: torch.Tensor, *others: Any, **options: Any) -> torch.Tensor:
        return tokens.new_full(tokens.shape[:1], tokens.shape[1] >= case.prompt_tokens + 8, dtype=torch.bool)

    options = {"max_new_tokens": case.new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": None}
    calls: dict[str, Generate] = {"neve": functools.partial(ours.generate, **options)}
    if with_stock:
        torch.compiler.reset()  # Each batch size gets code of its own, with no dynamic shapes.
        _choose_experts(stock, case.requests)
        calls["compiled"] = functools.partial(stock.generate, cache_implementation="static", **options)
    # The first call compiles, and the second records its CUDA graphs. A limit on tokens would change the cache's size.
    for call in (*calls.values(), *calls.values()):
        call(_draw_prompts(case, 0, ours.device), stopping_criteria=[enough])
    return calls


def time_calls(case: EngineCase, calls: dict[str, Generate]) -> dict[str, float]:
    def microseconds(call: Generate, seed: int) -> float:
        prompts = _draw_prompts(case, seed, "cuda")
        torch.cuda.synchronize()
        start = time.perf_counter()
        call(prompts)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    return medians_in_turns(calls, lambda call, number: microseconds(call, 1 + number))


def _choose_experts(model: Any, requests: int) -> None:
    """Some releases always decode with `batched_mm`, which copies each token's experts. A batch is better grouped."""
    from transformers.integrations import moe

    if hasattr(model.config, "num_experts") and "auto" not in moe.ALL_EXPERTS_FUNCTIONS:
        moe.ExpertsInterface.register("always_grouped", moe.grouped_mm_experts_forward)
        model.set_experts_implementation("grouped_mm" if requests == 1 else "always_grouped")


def _draw_prompts(case: EngineCase, seed: int, device: Any) -> torch.Tensor:
    shape, generator = (case.requests, case.prompt_tokens), torch.Generator().manual_seed(seed)
    return torch.randint(CONFIGS[case.model]["vocab_size"], shape, generator=generator).to(device)
