"""Accelerated models against diffusers' own."""

import copy
import pickle
from collections import Counter

import pytest
import torch

import neve
from tests.support.decoding import counted_operators

diffusers = pytest.importorskip("diffusers", minversion="0.44")

from tests.diffusers.models import MODELS, arguments_for, build, error, exact_result, run, widened  # noqa: E402

pytestmark = pytest.mark.no_memcheck


def accelerated(model, **options):
    neve.diffusers.accelerate(ours := copy.deepcopy(model), **options)
    return ours


def assert_as_near_as_diffusers(ours, stock, arguments):
    expected = exact_result(stock, arguments)
    with torch.no_grad(), counted_operators() as operators:
        assert error(run(ours, arguments), expected) <= 1.2 * error(run(stock, arguments), expected) + 2e-6
    return operators


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_diffusers(name, device):
    arguments = arguments_for(name, stock := build(name, device))
    before = copy.deepcopy(arguments)
    operators = assert_as_near_as_diffusers(accelerated(stock), stock, arguments)
    torch.testing.assert_close(arguments, before, atol=0, rtol=0)
    # A block that gave up halfway and ran diffusers' code would attend twice.
    assert operators["attention"] == {"wan-from-image": 6, "ltx2": 12, "ltx2-gated": 12}.get(name, 4)
    assert operators["rms_norm_rope"] == {"wan": 4, "flux": 12, "ltx2": 16}[name.partition("-")[0]]


@pytest.mark.parametrize("name", ["wan", "flux", "ltx2"])
def test_it_matches_diffusers_in_float16(name, device):
    stock = build(name, device, torch.float16)
    assert assert_as_near_as_diffusers(accelerated(stock), stock, arguments_for(name, stock))["rms_norm_rope"]


@pytest.mark.parametrize("quant", ["fp8", "int8"])
@pytest.mark.parametrize("name", ["wan-from-image", "flux", "ltx2-gated"])
def test_in_8_bits_it_is_near_diffusers(name, quant, device):
    stock = build(name, device, torch.bfloat16)
    arguments = arguments_for(name, stock, *[(4, 16, 32)] * (device == "cuda"))
    ours = accelerated(stock, quant=quant, precision="8bit")
    with torch.no_grad(), counted_operators() as operators:
        fused = run(ours, arguments)
    left = [name for name, layer in ours.named_modules() if type(layer) is torch.nn.Linear and "blocks." in name]
    assert operators["activation"] and all("norm" in name or "gate_logits" in name for name in left)
    # A product of two numbers in e4m3 is off by 3.7%, and the residual stream is not rounded.
    assert error(fused, exact_result(stock, arguments)) < (0.04 if quant == "fp8" else 0.02)
    with torch.no_grad(), torch.nn.modules.module.register_module_forward_hook(lambda *given: None):
        assert error(run(ours, arguments), fused) < 0.04  # With hooks the blocks run diffusers' own code.


def test_the_report_says_what_was_taken_and_left():
    model = build("wan", dtype=torch.bfloat16)
    model.blocks[1].attn2.set_processor(type("OwnProcessor", (), {})())
    report = neve.diffusers.accelerate(model, precision="8bit")
    assert report.taken["blocks.0"] == "fused norms, RoPE and activations"
    assert report.taken["blocks.1.attn1"] == "the back end neve_8bit"
    assert report.left == {
        "blocks.1.attn2": "its OwnProcessor has no back ends",
        "blocks.1": "its attention's processor is OwnProcessor",
    }
    assert neve.diffusers.accelerate(model, precision="8bit") == report


def test_bad_arguments_change_nothing():
    with pytest.raises(TypeError, match="must be a diffusers model, such as a pipeline's transformer, not Linear"):
        neve.diffusers.accelerate(torch.nn.Linear(2, 2))
    arguments = arguments_for("wan", model := build("wan"))
    for options in ({"quant": "fp7"}, {"precision": "4bit"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            neve.diffusers.accelerate(model, **options)
    with torch.no_grad(), counted_operators() as operators:
        run(model, arguments)
    assert not operators


@pytest.mark.parametrize("name", ["wan", "flux", "ltx2"])
def test_it_trains(name, device):
    arguments = arguments_for(name, stock := build(name, device))

    def gradients(model, arguments):
        run(model.train(), arguments).square().mean().backward()
        return torch.cat([w.grad.flatten().float() for w in model.parameters() if w.grad is not None])

    ours = accelerated(stock)
    with counted_operators() as operators:
        assert error(gradients(ours, arguments), gradients(*widened(stock, arguments))) < (
            0.02 if device == "cuda" else 1e-5
        )
    assert operators["attention"] and not operators["rms_norm_rope"]


class LowRank(torch.nn.Module):
    """It wraps a linear layer, as PEFT's LoRA does."""

    def __init__(self, base):
        super().__init__()
        self.base_layer, self.weight, self.bias = base, base.weight, base.bias

    def forward(self, x):
        return self.base_layer(x) + x[..., :1]


def _wrap_linear_layers(model):
    for layer in list(model.modules()):
        for name, child in layer.named_children():
            if type(child) is torch.nn.Linear and name in ("to_q", "to_v", "proj", "proj_mlp", "2"):
                setattr(layer, name, LowRank(child))


def _hook_norms(model):
    for name, layer in model.named_modules():
        if name.endswith("norm_q"):
            layer.register_forward_hook(lambda _, given, result: 3 * result)


def _fuse_projections(model):
    next(layer for layer in model.modules() if hasattr(layer, "processor")).fuse_projections()


@pytest.mark.parametrize("change", [_wrap_linear_layers, _hook_norms, _fuse_projections])
@pytest.mark.parametrize("name", ["wan", "flux", "ltx2"])
def test_later_changes_to_the_model_count(name, change):
    ours = accelerated(stock := build(name))
    change(ours), change(stock)
    assert_as_near_as_diffusers(ours, stock, arguments_for(name, stock))


def test_ltx2_guidance_options():
    stock = build("ltx2-gated")
    for options in ({"spatio_temporal_guidance_blocks": [1]}, {"isolate_modalities": True}):
        assert_as_near_as_diffusers(accelerated(stock), stock, arguments_for("ltx2-gated", stock) | options)


def test_it_saves_and_pickles(tmp_path):
    ours = accelerated(stock := build("flux"))
    ours.save_pretrained(tmp_path)
    loaded = diffusers.AutoModel.from_pretrained(str(tmp_path))
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), atol=0, rtol=0)
    twin = pickle.loads(pickle.dumps(ours))
    assert assert_as_near_as_diffusers(twin, stock, arguments_for("flux", stock))["rms_norm_rope"]


def test_a_quantised_model_is_not_saved_as_if_it_could_be_loaded(tmp_path):
    with pytest.raises(neve.UnsupportedError, match="save_pretrained does not know neve's quantised layers"):
        accelerated(build("wan", dtype=torch.bfloat16), quant="fp8").save_pretrained(tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_compiled_blocks_keep_the_back_end():
    ours, found = accelerated(stock := build("flux")), Counter()

    def backend(graph, inputs):
        found.update(str(node.target) for node in graph.graph.nodes)
        return graph

    ours.compile_repeated_blocks(backend=backend, fullgraph=True)
    arguments = arguments_for("flux", stock)
    with torch.no_grad():
        assert error(run(ours, arguments), run(stock, arguments)) < 1e-5
    assert any(name.startswith("neve.attention") for name in found)


def test_a_pipeline_makes_the_same_video(device):
    stock, generator = build("wan", device), torch.Generator()
    prompt = torch.randn(2, 24, 32).to(device, stock.proj_out.weight.dtype)

    def latents(model):
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        pipeline = diffusers.WanPipeline(None, None, vae=None, transformer=model, scheduler=scheduler)
        sizes = {"height": 64, "width": 96, "num_frames": 5, "num_inference_steps": 4, "output_type": "latent"}
        return pipeline(
            prompt_embeds=prompt[:1], negative_prompt_embeds=prompt[1:], generator=generator.manual_seed(0), **sizes
        ).frames

    with counted_operators() as operators:
        assert error(latents(accelerated(stock)), latents(stock)) < (0.02 if device == "cuda" else 1e-5)
    assert operators["attention"] == 4 * 2 * 4 == operators["rms_norm_rope"]
