"""The engines' tokens, under CUDA graphs, chunked prefill and shared prefixes."""

import json
import re
from pathlib import Path

import pytest
import torch

from neve.engines.selection import SUPPORTED_VERSIONS
from tests.engines import checkpoints, judge

# A checkpoint, the attention backend, and the shape of EAGLE's drafts.
_UNDER_NEVE_RUN = {
    "sglang": [
        ("llama", "fa3", "chain"), ("llama", "flashinfer", "tree"), ("qwen3-fp8", "fa3", None),
        ("qwen3_moe-fp8_blocks", "flashinfer", None), ("deepseek_v3", "fa3", None), ("deepseek_v3", "flashinfer", None),
    ],
    "vllm": [("llama", None, None), ("qwen3_moe-fp8_blocks", "FLASHINFER", None)],
}  # fmt: skip
_DENSE, _SPARSE = "attention linear rope", "attention linear experts rope"
# A checkpoint, the parts that the plugin must serve, and the shape of EAGLE's drafts.
_IN_BOTH_PLUGINS = [
    ("llama", _DENSE, "chain"), ("qwen3_moe", _SPARSE, None), ("qwen3_moe-fp8_blocks", _SPARSE, None),
    ("deepseek_v3", "attention linear experts", None),
    *((name, _DENSE, None) for name in ("qwen3-fp8", "qwen2-int8", "llama-int4", "qwen2-awq", "qwen3-gptq")),
]  # fmt: skip


def _in_each_version(cases):
    return [
        pytest.param(f"{engine}-{version}", *case, marks=[pytest.mark.gpu, pytest.mark.engines])
        for engine, versions in SUPPORTED_VERSIONS.items()
        for version in versions
        for case in cases[engine]
    ]


@pytest.fixture
def serve(run_in, tmp_path):
    """Judges what the engine generates, and returns its log."""

    def serve(environment, name, backend, drafts, **options):
        checkpoints.write(tmp_path, name)
        rounds = judge.rounds_of_prompts()
        job = {
            "engine": environment.partition("-")[0], "model": str(tmp_path / "served"), "backend": backend,
            "draft": drafts and str(tmp_path / "eagle"), "tree": drafts == "tree", "rounds": rounds,
            "new_tokens": judge.NEW_TOKENS,
        }  # fmt: skip
        (tmp_path / "job").write_text(json.dumps(job))
        log = run_in(
            environment, Path(__file__).with_name("generate.py"), tmp_path / "job", tmp_path / "out", **options
        )
        answers = json.loads((tmp_path / "out").read_text())
        judge.assert_right(tmp_path, name, rounds[0] + rounds[1], answers, "cuda")
        assert answers[-1]["cached"] > 500
        return log

    return serve


@pytest.mark.parametrize(("environment", "name", "backend", "drafts"), _in_each_version(_UNDER_NEVE_RUN))
def test_under_neve_run(serve, environment, name, backend, drafts):
    log = serve(environment, name, backend, drafts, under_neve_run=True)
    assert "neve: calls that reached neve" in log
    assert "serves these layers" not in log


@pytest.mark.parametrize(
    ("environment", "name", "parts", "drafts"), _in_each_version(dict.fromkeys(SUPPORTED_VERSIONS, _IN_BOTH_PLUGINS))
)
def test_with_the_plugin(serve, environment, name, parts, drafts):
    log = serve(environment, name, "neve", drafts)
    assert re.findall(r"(\w+) \(\d+\)", re.search("serves these layers: (.*)", log)[1]) == parts.split()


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
