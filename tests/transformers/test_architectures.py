"""Every architecture that a tiny configuration can build gives eager's results on neve, plain and padded."""

import contextlib
import inspect

import pytest
import torch

import neve

transformers = pytest.importorskip("transformers")

from tests.support import tiny_models  # noqa: E402
from tests.support.decoding import counted_steps, decoded_logits  # noqa: E402

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("ignore")]

# The sweep would prove little if these were skipped.
MUST_BUILD = ("bert", "bloom", "clip", "deepseek_v3", "llama", "longformer", "mpnet", "mpt", "t5", "whisper", "xglm")
MUST_BUILD_CAUSAL = ("llama", "llama4_text", "qwen3_next", "qwen3_5_text")
MUST_BE_RECORDED = ("llama", "mistral", "qwen3", "gemma2", "gpt_neox")
TOKENS = 24


def pytest_generate_tests(metafunc):
    step, auto = metafunc.config.getoption("architecture_step"), transformers.models.auto.modeling_auto
    for name, types, always in (
        ("model_type", auto.MODEL_MAPPING_NAMES, MUST_BUILD),
        ("causal_type", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MUST_BUILD_CAUSAL + MUST_BE_RECORDED),
    ):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, sorted({*sorted(types)[::step], *always}))


def draw_media(model, parameters):
    vision = getattr(model.config, "vision_config", model.config)
    if "pixel_values" in parameters:
        return {"pixel_values": torch.randn(2, getattr(vision, "num_channels", 3), *[vision.image_size] * 2)}
    if "input_features" in parameters:
        return {"input_features": torch.randn(2, model.config.num_mel_bins, 2 * model.config.max_source_positions)}
    return {"input_values": torch.randn(2, 4000)}


def draw_inputs(model, with_media):
    """For each case, the model's arguments and which of its first result's rows are no padding."""
    parameters, ids = inspect.signature(model.forward).parameters, torch.randint(5, 200, (2, TOKENS))
    shared = {name: ids.roll(i, 1) for i, name in enumerate(("input_ids", "decoder_input_ids")) if name in parameters}
    shared |= draw_media(model, parameters) if with_media else {}
    right = torch.arange(TOKENS) < torch.tensor([[TOKENS], [TOKENS - 9]])
    padded = {"right": right, "left": right.flip(1)} if "input_ids" in shared else {}
    return {"plain": (shared, ...)} | {
        side: (shared | {"attention_mask": shown.long()}, shown) for side, shown in padded.items()
    }


def run_eagerly(model_type):
    """The first configuration and inputs that eager attention runs, and its results; or None."""
    for keeps_layers in (False, True):
        try:
            config = tiny_models.tiny_config(model_type, keeps_layers)
            eager = tiny_models.build(config, "eager")
        except Exception:
            continue
        for with_media in (False, True):
            with contextlib.suppress(Exception):
                cases = draw_inputs(eager, with_media)
                return config, cases, {name: run(eager, *case) for name, case in cases.items()}
    return None


def run(model, arguments, rows):
    torch.manual_seed(0)
    result = model(**arguments)[0]
    return result[rows] if rows is not ... and result.shape[:2] == rows.shape else result


def agree(result, wanted):
    return torch.allclose(result, wanted, rtol=0, atol=1e-3 * wanted.nan_to_num().abs().max().item(), equal_nan=True)


@torch.no_grad()
def test_it_gives_eagers_results(model_type):
    neve.transformers.register()
    if (found := run_eagerly(model_type)) is None:
        assert model_type not in MUST_BUILD
        pytest.skip("no tiny configuration runs with eager attention")
    config, cases, expected = found
    ours, accelerated = tiny_models.build(config, "neve"), tiny_models.build(config, "eager")
    neve.transformers.accelerate(accelerated)
    for name, case in cases.items():
        result, wanted = run(ours, *case), expected[name]
        # Left padding has rows that see no key, which eager attention spreads over all keys and fused ones do not.
        # A few models read those rows.
        if name == "left" and ours._supports_sdpa and not agree(result, wanted):
            wanted = run(tiny_models.build(config, "sdpa"), *case)
        assert agree(result, wanted), f"{name}: off by {(result - wanted).abs().max():.1e}"
        assert agree(run(accelerated, *case), wanted), f"{name}, accelerated"


def test_an_accelerated_model_decodes_eagers_logits(causal_type):
    """Steps are replayed without their Python, as a CUDA graph would."""
    inputs = torch.randint(5, 200, (2, 18)), 12, [0, 5]
    try:
        config = tiny_models.tiny_config(causal_type)
        wanted = decoded_logits(tiny_models.build(config, "eager", transformers.AutoModelForCausalLM), *inputs)
    except Exception:
        assert causal_type not in MUST_BUILD_CAUSAL
        pytest.skip("no tiny configuration runs with eager attention")
    neve.transformers.accelerate(ours := tiny_models.build(config, "eager", transformers.AutoModelForCausalLM))
    with counted_steps() as steps:
        assert agree(decoded_logits(ours, *inputs), wanted)
    assert steps["replayed"] == 5 or causal_type not in MUST_BE_RECORDED


@torch.no_grad()
def test_a_quantized_model_gives_the_logits_of_its_values_after_saving(causal_type, tmp_path):
    ids = torch.randint(5, 200, (2, TOKENS))
    try:
        config = tiny_models.tiny_config(causal_type)
        ours = tiny_models.build(config, "eager", transformers.AutoModelForCausalLM)
        ours.save_pretrained(tmp_path / "plain")
        eager = type(ours).from_pretrained(tmp_path / "plain", attn_implementation="eager")
        assert agree(eager(ids).logits, ours(ids).logits)
    except Exception:
        assert causal_type not in MUST_BUILD_CAUSAL
        pytest.skip("no tiny configuration runs with eager attention")
    for name in neve.nn.quantize_model(ours, "int8").taken:
        layer, plain = ours.get_submodule(name), eager.get_submodule(name)
        if isinstance(layer, neve.nn.QuantizedLinear):
            plain.weight.copy_(neve.dequantize(layer.weight, dtype=torch.float32))
            continue
        for part, weight in (
            (layer.up, plain.gate_up_proj if plain.has_gate else plain.up_proj),
            (layer.down, plain.down_proj),
        ):
            (weight.mT if plain.is_transposed else weight).copy_(neve.dequantize(part.weight, dtype=torch.float32))
    ours.save_pretrained(tmp_path / "quantized")
    loaded = neve.transformers.load(tmp_path / "quantized", device="cpu", attn_implementation="eager")
    assert agree(loaded(ids).logits, eager(ids).logits)
