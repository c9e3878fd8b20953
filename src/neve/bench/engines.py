"""Times vLLM with neve's plugin beside the same vLLM without it, on dummy weights."""

import contextlib
import functools
import importlib.util
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from neve.bench.engine_cases import CASES, CONFIGS, EngineCase
from neve.engines.selection import SUPPORTED_VERSIONS, is_supported

_BACKENDS = {"neve": "neve", "stock": None}
_PASSES = 3
_CACHE_BYTES, _FREE_BYTES = 11 << 29, 76 << 30


def obstacle() -> str | None:
    """Why the suite cannot run here, if it cannot."""
    if importlib.util.find_spec("vllm") is None or not is_supported("vllm"):
        return f"it needs vLLM {' or '.join(SUPPORTED_VERSIONS['vllm'])}"
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < _FREE_BYTES:
        return f"two engines at once need {_FREE_BYTES >> 30} GiB of the GPU's memory"
    return None


def measure(*, with_stock: bool) -> Iterator[tuple[EngineCase, dict[str, float]]]:
    """Microseconds for each case's whole load, by engine."""
    for model, loads in itertools.groupby(CASES, lambda case: case.model):
        with _started(model, list(_BACKENDS) if with_stock else ["neve"]) as engines:
            for case in loads:
                # They take turns, so that a drift of the card's clocks touches all alike. The first pass warms them.
                passes = [
                    {name: process.submit(_serve, case, seed).result() for name, process in engines.items()}
                    for seed in range(1 + _PASSES)
                ]
                yield case, {name: statistics.median(times[name] for times in passes[1:]) for name in engines}


@contextlib.contextmanager
def _started(model: str, names: Sequence[str]) -> Iterator[dict[str, ProcessPoolExecutor]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "config.json").write_text(json.dumps(CONFIGS[model]))
        spawn = functools.partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        engines = {name: stack.enter_context(spawn()) for name in names}
        starts = [process.submit(_start, folder, _BACKENDS[name]) for name, process in engines.items()]
        for process in engines.values():
            stack.callback(process.submit, _stop)
        for start in starts:
            start.result()
        yield engines


# What follows runs in an engine's own process.
_running: list[Any] = []


def _start(folder: str, backend: str | None) -> None:
    import vllm

    # With the cache's size given, the share of the memory is only what must be free at the start.
    engine = vllm.LLM(
        folder, attention_backend=backend, load_format="dummy", skip_tokenizer_init=True, max_num_seqs=64,
        max_model_len=2048, kv_cache_memory_bytes=_CACHE_BYTES, gpu_memory_utilization=0.1,
    )  # fmt: skip
    _running.append(engine)


def _serve(case: EngineCase, seed: int) -> float:
    import vllm

    # New prompts keep the prefix cache out of it, and sampled tokens spread over the experts as real text does.
    shape = case.requests, case.prompt_tokens
    prompts = np.random.default_rng([seed, *shape]).integers(CONFIGS[case.model]["vocab_size"], size=shape).tolist()
    sampling = vllm.SamplingParams(max_tokens=case.new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    _running[0].generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)
    return (time.perf_counter() - start) * 1e6


def _stop() -> None:
    for engine in _running:
        engine.llm_engine.engine_core.shutdown()
