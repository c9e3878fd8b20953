"""usage: select_plugin.py ENGINE. Takes that engine, on any machine, up to where it would load a model."""

import argparse
import importlib
import json
import sys
import types
from unittest import mock

import pytest
import torch
import without_gpu

import neve


def of_another_version():
    return mock.patch("importlib.metadata.version", return_value="9.9.9")


def plugin_modules():
    return {name for name in sys.modules if name.startswith("neve.engines.")}


def in_sglang():
    without_gpu.pretend_h100()
    # SGLang only logs a model's file that it cannot import.
    for name in (
        *("entrypoints.engine", "layers.attention.flashinfer_backend", "layers.attention.flashattention_backend"),
        *("layers.attention.flashinfer_mla_backend", "models.llama_eagle", "models.qwen3_moe", "models.deepseek_v2"),
    ):
        importlib.import_module(f"sglang.srt.{name}")
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()

    def resolved(backend):
        ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
        arguments = ServerArgs.from_cli_args(parser.parse_args(["--model-path=dummy", "--attention-backend", backend]))
        getattr(arguments, "resolve_once", list)()
        return arguments

    def start_scheduler(arguments):
        """Its own part fails at once, for want of the other arguments."""
        from sglang.srt.managers.scheduler import Scheduler

        with pytest.raises(TypeError, match="missing"):
            Scheduler.__init__(types.SimpleNamespace(), arguments)

    with of_another_version():
        start_scheduler(resolved("triton"))
        assert plugin_modules() == {"neve.engines.sglang", "neve.engines.selection"}
        with pytest.raises(neve.UnsupportedError, match=r"for sglang 0\.5\.17 and 1\.0\.1, but this is 9\.9\.9"):
            resolved("neve")
    start_scheduler(arguments := resolved("neve"))
    parts = ["attention", "linear", "experts", "rope", "recurrent"]
    assert json.loads(arguments.json_model_override_args) == {"neve_plugin": parts}
    from sglang.kernels.ops.attention import flash_attention_v3

    assert flash_attention_v3._load_fa3_kernels()["flash_attn_with_kvcache"].__module__ == "neve.compat.sgl_fa3"
    assert "neve.engines.sglang.experts" in plugin_modules()
    # SGLang's own sampler of drafts cannot be compiled under `neve run`.
    from sglang.srt.speculative import eagle_utils

    if sample_tree := getattr(eagle_utils, "tree_speculative_sampling_target_only", None):
        with mock.patch("neve.compat.sgl_kernel.tree_speculative_sampling_target_only") as ours:
            sample_tree(predicts=1)
        ours.assert_called_once_with(predicts=1)


def in_vllm():
    from vllm.config import AttentionConfig
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends import registry

    from neve.engines.vllm import register

    with of_another_version():
        register()
        assert AttentionConfig(backend="FLASH_ATTN").backend.get_path().startswith("vllm.")
        with pytest.raises(neve.UnsupportedError, match=r"for vllm 0\.26\.0, but this is 9\.9\.9"):
            AttentionConfig(backend="neve").backend.get_class()
    registry.AttentionBackendEnum.CUSTOM.clear_override()
    load_general_plugins()
    assert plugin_modules() == {"neve.engines.vllm", "neve.engines.selection"}
    assert AttentionConfig(backend="neve").backend.get_class().__name__ == "NeveBackend"

    from vllm.model_executor.layers.fused_moe.oracle import fp8

    from neve.engines.vllm import worker

    config = types.SimpleNamespace(additional_config={}, model_config=types.SimpleNamespace(use_mla=True))
    worker.prefer(config, ("attention", "linear", "experts"))
    assert AttentionConfig(backend="neve").backend.get_class().__name__ == "NeveMlaBackend"
    assert [kind.__name__ for kind in fp8.backend_to_kernel_cls(fp8.Fp8MoeBackend.TRITON)] == ["NeveExperts"]

    from neve.engines.vllm import recurrent

    config = mock.Mock(**{"speculative_config.method": "ngram", "model_config.dtype": torch.bfloat16})
    layer = mock.Mock(activation="silu", head_k_dim=128, head_v_dim=128, get_state_dtype=lambda: [torch.bfloat16] * 2)
    layer.conv1d.weight = torch.zeros(384, 1, 4)
    type(layer).__module__, _, type(layer).__qualname__ = recurrent._QWEN.rpartition(".")
    with pytest.raises(neve.UnsupportedError, match="with drafts by 'ngram', vLLM's recurrent layers"):
        recurrent.take(layer, config)


without_gpu.fill_absent_packages()
{"sglang": in_sglang, "vllm": in_vllm}[sys.argv[1]]()
print("The plugin was selected.")
