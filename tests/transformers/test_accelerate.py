"""An accelerated model is still a transformers model, and what neve does not know is left as it is."""

import copy
import pickle

import pytest
import torch

import neve
from tests.support.decoding import counted_operators, counted_steps, decoded_logits

transformers = pytest.importorskip("transformers")

import safetensors.torch  # noqa: E402
from transformers.models.llama import modeling_llama as llama  # noqa: E402

from tests.transformers import families  # noqa: E402

pytestmark = pytest.mark.no_memcheck
TOKENS = torch.randint(5, 200, (2, 16), generator=torch.Generator().manual_seed(0))


def accelerated(model_type, **settings):
    neve.transformers.accelerate(model := families.build(model_type, **settings))
    return model


def assert_decodes_like(model, eager):
    torch.testing.assert_close(decoded_logits(model, TOKENS, 12), decoded_logits(eager, TOKENS, 12), atol=2e-4, rtol=0)


def test_the_report_says_what_was_taken_and_left():
    model = families.build("deepseek_v4")
    report = neve.transformers.accelerate(model)
    assert report.taken["model.layers.0.mlp.experts"] == "moe" and report.taken["model.norm"] == "rms_norm"
    assert report.left["model.layers.0.self_attn"] == "it supports no other attention than eager"
    assert "4 x model.layers.*.mlp.experts: moe" in str(report)
    assert neve.transformers.accelerate(model) == report
    with pytest.raises(TypeError, match="model must be a transformers PreTrainedModel, not Linear"):
        neve.transformers.accelerate(torch.nn.Linear(2, 2))


def test_graphs_can_be_turned_off():
    report = neve.transformers.accelerate(model := accelerated("llama"), graphs=False)
    with counted_steps() as steps:
        assert_decodes_like(model, families.build("llama"))
    assert not steps and report.left == {"model (decoding)": "graphs is False"}


@pytest.mark.parametrize("model_type", ["qwen3", "gpt_oss", "qwen3_5_text"])
def test_it_saves_copies_and_pickles(model_type, tmp_path):
    model, eager = accelerated(model_type), families.build(model_type)
    assert_decodes_like(model, eager)
    for name, own in (("ours", model), ("eager", eager)):
        own.save_pretrained(tmp_path / name)
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "eager/config.json").read_text()
    ours, theirs = (safetensors.torch.load_file(tmp_path / name / "model.safetensors") for name in ("ours", "eager"))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    twins = (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        neve.transformers.load(tmp_path / "ours", device="cpu"),
    )
    for weight in model.parameters():
        weight.data.zero_()
    for twin in twins:
        with counted_steps() as steps:
            assert_decodes_like(twin, eager)
        assert steps["replayed"] == 3


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss", "qwen3_5_text", "nemotron_h"])
def test_it_trains_with_eagers_gradients_and_then_decodes_with_the_new_weights(model_type):
    models = accelerated(model_type), families.build(model_type)
    with torch.inference_mode():
        decoded_logits(models[0], TOKENS, 12)
    for model in models:
        model.train()(TOKENS, labels=TOKENS).loss.backward()
    for (name, ours), theirs in zip(models[0].named_parameters(), models[1].parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3, msg=name)
    for model in models:
        torch.optim.SGD(model.eval().parameters(), 0.02).step()
    assert_decodes_like(*models)


def test_an_adapter_trains_between_frozen_layers():
    class Adapted(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer, self.gain = layer, torch.nn.Parameter(torch.tensor(-2.0))

        def forward(self, x):
            return self.layer(x) * self.gain

    models = accelerated("llama").requires_grad_(False), families.build("llama").requires_grad_(False)
    for model in models:
        mlp = model.model.layers[1].mlp
        mlp.up_proj = Adapted(mlp.up_proj)
        model(TOKENS, labels=TOKENS).loss.backward()
    torch.testing.assert_close(*(model.model.layers[1].mlp.up_proj.gain.grad for model in models))
    assert_decodes_like(*models)


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_it_compiles_whole(model_type, device):
    model = accelerated(model_type)
    exact = model(TOKENS).logits
    plain = families.in_bfloat16(families.build(model_type), device)(TOKENS.to(device)).logits.cpu()
    compiled = torch.compile(families.in_bfloat16(model, device), fullgraph=True, backend="aot_eager")
    result = compiled(TOKENS.to(device), use_cache=False).logits.cpu()
    assert (result - exact).abs().median() <= 2 * (plain - exact).abs().median()


def test_it_may_change_its_dtype_and_device_afterwards(device):
    inputs, model = (TOKENS, 12), accelerated("qwen3")
    exact, plain = decoded_logits(model, *inputs), decoded_logits(families.build("qwen3").to(device).half(), *inputs)
    with counted_steps() as steps, counted_operators() as operators:
        result = decoded_logits(model.to(device).half(), *inputs)
    assert steps["replayed"] == 3 and operators["project_qkv"]
    assert (result - exact).abs().mean() <= 2 * (plain - exact).abs().mean()


class ClampedNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.clamp(-100, 100))


class CentredNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x - x.mean(-1, keepdim=True))


class OtherEpsNorm(llama.LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


@pytest.mark.parametrize("norm_class", [ClampedNorm, CentredNorm, OtherEpsNorm])
def test_a_norm_that_differs_a_little_is_left(norm_class):
    models = families.build("llama"), families.build("llama")
    for model in models:
        model.model.layers[2].input_layernorm.__class__ = norm_class
    assert neve.transformers.accelerate(models[0]).left["model.layers.2.input_layernorm"] == "it is no RMSNorm"
    assert_decodes_like(*models)


def test_a_patched_mlp_or_rotation_is_left(monkeypatch):
    earlier = accelerated("llama")
    forward, rotate = llama.LlamaMLP.forward, llama.apply_rotary_pos_emb
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: 2 * forward(self, x))
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: rotate(q, k, cos, -sin))
    report = neve.transformers.accelerate(model := families.build("llama"))
    assert {"model.layers.0.mlp", "model.layers.0.self_attn (RoPE)"} <= report.left.keys()
    for own in (model, earlier):
        assert_decodes_like(own, families.build("llama"))


def test_experts_can_be_asked_for_alone():
    neve.transformers.register()
    model = families.build("gpt_oss")
    model.set_experts_implementation("neve")
    with counted_operators() as operators:
        assert_decodes_like(model, families.build("gpt_oss"))
    assert set(operators) == {"moe", "activation"}
