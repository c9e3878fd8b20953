"""The engines' tokens, under CUDA graphs, chunked prefill and shared prefixes."""

import itertools
import json
import re
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from neve.engines.selection import SUPPORTED_VERSIONS
from tests.engines import checkpoints, judge

_GENERATE = Path(__file__).with_name("generate.py")


class Run(NamedTuple):
    checkpoint: str
    backend: str | None = "neve"
    extra: str = ""
    """EAGLE's drafts as a "chain" or a "tree", an "fp8_cache", "float16", or "http" for the engine's server."""

    @property
    def dtype(self):
        return "float16" if self.extra == "float16" else "bfloat16"


_UNDER_NEVE_RUN = {
    "sglang": [
        Run("llama", "fa3", "chain"), Run("llama", "flashinfer", "tree"), Run("qwen3-fp8", "fa3"),
        Run("qwen3_moe-fp8_blocks", "flashinfer"), Run("deepseek_v3", "fa3"), Run("deepseek_v3", "flashinfer"),
        Run("gemma2", "fa3"), Run("gemma2", "flashinfer"), Run("qwen3", "flashinfer", "fp8_cache"),
        Run("llama", "flashinfer", "float16"),
    ],
    # Later versions take FlashMLA from a package of its own.
    "sglang-0.5.17": [Run("deepseek_v3", "flashmla")],
    "vllm": [
        Run("llama", None), Run("qwen3_moe-fp8_blocks", "FLASHINFER"), Run("llama", "FLASHINFER", "chain"),
        Run("qwen3", "FLASHINFER", "fp8_cache"), Run("llama", "FLASHINFER", "float16"),
    ],
}  # fmt: skip
# With the parts that the plugin must serve, beside attention and the linear layers.
_WITH_THE_PLUGIN = {
    Run("llama", extra="chain"): "rope",
    Run("qwen3", extra="fp8_cache"): "rope",
    Run("qwen3_moe-fp8_blocks", extra="http"): "experts rope",
    Run("gemma2"): "",
    **{Run(name, extra="float16"): "rope" for name in ("qwen3", "qwen2-awq")},
    **{Run(name): "experts" for name in ("deepseek_v3", "gpt_oss")},
    **{Run(name): "rope" for name in ("qwen2-int8", "llama-int4", "qwen2-awq", "qwen3-gptq")},
    **{Run(f"qwen3_moe{format}"): "experts rope" for format in ("", "-fp8", "-fp8_blocks", "-fp8_static")},
    **{Run(name): "recurrent" for name in ("kimi_linear", "nemotron_h")},
    **{Run("qwen3_next", extra=extra): "experts recurrent" for extra in ("", "chain")},
    Run("qwen3_5_text"): "recurrent",
}
# vLLM has Qwen3.5 only with its vision model.
_PLUGIN_RUNS = {"sglang": _WITH_THE_PLUGIN, "vllm": [run for run in _WITH_THE_PLUGIN if run != Run("qwen3_5_text")]}


def _in_each_version(runs):
    marks = [pytest.mark.gpu, pytest.mark.engines]
    return [
        pytest.param(f"{engine}-{version}", run, marks=marks, id="-".join([engine, version, *filter(None, run)]))
        for engine, versions in SUPPORTED_VERSIONS.items()
        for version in versions
        for run in (*runs[engine], *runs.get(f"{engine}-{version}", ()))
    ]


@pytest.fixture
def serve(run_in, tmp_path):
    """Judges what the engine generates, and returns its log."""

    def serve(environment, run, under_neve_run=False):
        checkpoints.write(tmp_path, run.checkpoint)
        if has_drafts := run.extra in ("chain", "tree"):
            checkpoints.write_eagle(tmp_path)
        first, second = judge.rounds_of_prompts()
        is_hybrid, has_fp8_cache = "recurrent" in _WITH_THE_PLUGIN.get(run, ""), run.extra == "fp8_cache"
        # Alone, a prompt of one token looks like a step of decoding, but has no state yet.
        greedy = [first, first[:1], second] if is_hybrid else [first, second]
        rounds = [(prompts, {"temperature": 0}) for prompts in greedy]
        # A plugin leaves the engine its own sampler.
        if samples := under_neve_run and run.checkpoint == "llama":
            rounds.append((first, {"top_k": judge.TOP_K, "top_p": 0.99}))
        job = {
            "is_hybrid": is_hybrid, "over_http": run.extra == "http", "dtype": run.dtype,
            "engine": environment.partition("-")[0], "model": str(tmp_path / "served"), "backend": run.backend,
            "draft": str(tmp_path / "eagle") if has_drafts else None, "tree": run.extra == "tree",
            "cache_dtype": "fp8_e4m3" if has_fp8_cache else "auto", "rounds": rounds, "new_tokens": judge.NEW_TOKENS,
        }  # fmt: skip
        (tmp_path / "job").write_text(json.dumps(job))
        log = run_in(environment, _GENERATE, tmp_path / "job", tmp_path / "out", under_neve_run=under_neve_run)
        answers, prompts = json.loads((tmp_path / "out").read_text()), list(itertools.chain(*greedy))
        judge.assert_right(tmp_path, run.checkpoint, prompts, answers[: len(prompts)], "cuda", has_fp8_cache, run.dtype)
        # An engine may keep a recurrent layer's state only where a prefill's chunk ended.
        assert answers[len(prompts) - 1]["cached"] > (300 if is_hybrid else 500)
        if samples:
            judge.assert_sampled(tmp_path, first, answers[len(prompts) :], "cuda")
        return log

    return serve


@pytest.mark.parametrize(("environment", "run"), _in_each_version(_UNDER_NEVE_RUN))
def test_under_neve_run(serve, environment, run):
    log = serve(environment, run, under_neve_run=True)
    assert "neve: calls that reached neve" in log
    assert "serves these layers" not in log


@pytest.mark.parametrize(("environment", "run"), _in_each_version(_PLUGIN_RUNS))
def test_with_the_plugin(serve, environment, run):
    log = serve(environment, run)
    served = re.search("serves these layers: (.*)", log)[1]
    assert ("leaves some steps of the recurrent layers" in log) == (run == Run("qwen3_next", extra="chain"))
    parts = ["attention", "linear", *_WITH_THE_PLUGIN[run].split()]
    if environment.startswith("sglang") and run.dtype == "float16":
        parts.remove("rope")  # SGLang fuses the write only into a cache in bfloat16.
    assert re.findall(r"(\w+) \(\d+\)", served) == parts


@torch.no_grad()
def _generate(model, prompt):
    result = model.generate(
        torch.tensor([prompt]), do_sample=False, max_new_tokens=judge.NEW_TOKENS, eos_token_id=[], pad_token_id=0,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    logprobs, tokens = torch.cat(result.logits).log_softmax(-1).max(-1)
    return {"tokens": tokens.tolist(), "logprobs": logprobs.tolist()}


def test_the_judge_sees_one_lost_token_of_a_prompt(tmp_path):
    checkpoints.write(tmp_path, "llama")
    model, prompt = judge.load(tmp_path, torch.float32, "cpu"), judge.rounds_of_prompts()[0][2][:100]
    judge.assert_right(tmp_path, "llama", [prompt], [_generate(model, prompt)], "cpu")
    with pytest.raises(AssertionError, match="logprob"):
        judge.assert_right(tmp_path, "llama", [prompt], [_generate(model, prompt[1:])], "cpu")


def test_the_judge_holds_float16_to_its_own_precision(tmp_path):
    checkpoints.write(tmp_path, "llama")
    prompts = judge.rounds_of_prompts()[0]

    def judge_as_float16(dtype):
        model = judge.load(tmp_path, dtype, "cpu")
        model.set_attn_implementation("sdpa")
        answers = [_generate(model, prompt) for prompt in prompts]
        judge.assert_right(tmp_path, "llama", prompts, answers, "cpu", dtype="float16")

    judge_as_float16(torch.float16)
    with pytest.raises(AssertionError, match="logprob"):
        judge_as_float16(torch.bfloat16)
