"""Qwen3.5, Kimi Linear and Nemotron-H under `neve run --recurrent`, against transformers' own PyTorch."""

import subprocess
import sys

import pytest
import torch

pytest.importorskip("transformers")

from tests.support.gpus import needs_bfloat16
from tests.transformers import hybrid_models


@pytest.mark.no_memcheck
def test_a_prompt_and_its_decoding_match_transformers(device, tmp_path, monkeypatch):
    needs_bfloat16(device)
    # Where these are installed, the control would call them too.
    for library in ("fla", "causal_conv1d", "mamba_ssm"):
        monkeypatch.setitem(sys.modules, library, None)
    command = [sys.executable, "-m", "neve", "run", "--recurrent", "--", sys.executable, hybrid_models.__file__]
    subprocess.run([*command, device, tmp_path / "out"], check=True)
    results = torch.load(tmp_path / "out")
    for model_type in hybrid_models.CONFIGS:
        (logits, calls), model = results[model_type], hybrid_models.build(model_type)
        layer = "selective_scan" if model_type == "nemotron_h" else "gated_delta_rule"
        assert calls == dict.fromkeys([layer, "causal_conv", "gated_rms_norm"], 2 * (1 + hybrid_models.STEPS))
        plain = hybrid_models.logits_of(model)
        exact = hybrid_models.logits_of(model.float())
        for part in (slice(hybrid_models.PROMPT), slice(hybrid_models.PROMPT, None)):
            ours, theirs = ((x - exact)[:, part].abs().max() for x in (logits, plain))
            assert ours <= 2 * theirs < exact.std() / 2, model_type
