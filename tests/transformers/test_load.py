"""`neve.transformers.load` and `quantize_model`, against transformers' eager run of the dequantised weights."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import neve
from tests.support.memory import assert_same_bits

transformers = pytest.importorskip("transformers")
from tests.transformers import published  # noqa: E402

pytestmark = pytest.mark.no_memcheck

SIZES = {
    "vocab_size": 96, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.06,
}  # fmt: skip
# Every token takes every expert, so that rounding cannot change a choice.
MODELS = {
    "qwen2": {"tie_word_embeddings": True},
    "qwen3_moe": {"head_dim": 64, "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 256},
    "mixtral": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "gpt_oss": {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 8},
}
# Each writer, and whether neve then rounds the layers' inputs to 8 bits.
WRITERS = {
    "awq": (published.int4("awq"), False),
    "gptq": (published.int4("gptq"), False),
    "gptq-v2": (published.int4("gptq", 32, version="gptq_v2"), False),
    "gptq-act-order": (published.int4("gptq", act_order=True), False),
    "block-fp8": (published.block_fp8(), True),
    "block-fp8-e8m0": (published.block_fp8(torch.float8_e8m0fnu), True),
    "modelopt-fp8": (published.modelopt_fp8(), True),
    "modelopt-nvfp4": (published.modelopt_nvfp4(), False),
    **{
        name: (published.compressed_tensors(name), False)
        for name in ("W4A16", "W4A16_ASYM", "W8A16", "NVFP4", "MXFP4A16")
    },
    **{name: (published.compressed_tensors(name), True) for name in ("W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK")},
}
IDS = torch.randint(3, 96, (2, 19), generator=torch.Generator().manual_seed(0))


def tiny(model_type, dtype=torch.float32):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.2)
    return model


def saved(model_type, folder):
    tiny(model_type).save_pretrained(folder / "source")
    return folder / "source"


def dtype_on(device):
    return torch.float32 if device == "cpu" else torch.bfloat16


class InputsInFp8(torch.overrides.TorchFunctionMode):
    """Rounds what meets the layers' matrices, with a scale for each token. Routers and the head have fewer rows."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and len(args[1]) >= SIZES["hidden_size"]:
            scale = args[0].float().abs().amax(-1, keepdim=True) / 448
            args = (((args[0] / scale).to(torch.float8_e4m3fn).float() * scale).to(args[0].dtype), *args[1:])
        return function(*args, **(kwargs or {}))


def assert_like_eager(model, plain_folder, rounds_inputs=False, plain_is_rounded=False):
    """The error may be half as large again as that of eager layers which round as much."""

    def eager(dtype, rounds_inputs=False):
        options = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
        plain = transformers.AutoModelForCausalLM.from_pretrained(plain_folder, **options)
        with torch.no_grad(), InputsInFp8() if rounds_inputs else contextlib.nullcontext():
            return plain(IDS).logits

    exact, control = eager(torch.float32), eager(torch.bfloat16 if plain_is_rounded else model.dtype, rounds_inputs)
    error, rounding = ((x.cpu() - exact).norm() / exact.norm() for x in (model(IDS.to(model.device)).logits, control))
    assert error < 1.5 * rounding + 1e-4


@pytest.mark.parametrize("scheme", WRITERS)
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe"])
def test_a_published_checkpoint_gives_the_logits_of_its_values(device, tmp_path, model_type, scheme):
    writer, rounds_inputs = WRITERS[scheme]
    quantized, plain = published.write(saved(model_type, tmp_path), tmp_path, writer, shards=3)
    model = neve.transformers.load(quantized, device=device, dtype=dtype_on(device))
    # compressed-tensors restores NVFP4 only in bfloat16.
    assert_like_eager(model, plain, rounds_inputs, plain_is_rounded=scheme == "NVFP4")
    layer = model.model.layers[1]
    assert (layer.self_attn.o_proj.activations is not None) == rounds_inputs
    assert not any(parameter.dim() > 1 and len(parameter) > 8 for parameter in layer.parameters())

    model.save_pretrained(tmp_path / "again")
    again, ids = neve.transformers.load(tmp_path / "again", device=device), IDS.to(device)
    assert_same_bits(again(ids).logits, model(ids).logits)


def test_experts_that_transformers_renames(device, tmp_path):
    quantized, plain = published.write(saved("mixtral", tmp_path), tmp_path, published.int4("gptq", act_order=True))
    assert "model.layers.0.block_sparse_moe.experts.1.w3.qweight" in load_file(quantized / "model.safetensors")
    assert_like_eager(neve.transformers.load(quantized, device=device, dtype=dtype_on(device)), plain)


def test_gpt_oss(device, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = saved("gpt_oss", tmp_path)
    plain = load_file(source / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = stored.pop(name).shape
        blocks = stored[f"{name}_blocks"] = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        scales = stored[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    quantized = published.save(source, tmp_path / "quantized", stored, {"quant_method": "mxfp4"})
    model = neve.transformers.load(quantized, device=device, dtype=dtype_on(device))
    assert_like_eager(model, published.save(source, tmp_path / "plain", plain))
    model.save_pretrained(tmp_path / "again")
    again, ids = neve.transformers.load(tmp_path / "again", device=device), IDS.to(device)
    assert_same_bits(again(ids).logits, model(ids).logits)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fp8_experts_that_are_stored_as_one_tensor(device, tmp_path, is_transposed):
    tiny("qwen3_moe").save_pretrained(source := tmp_path / "source", save_original_format=False)
    plain = load_file(source / "model.safetensors")
    stored = dict(plain)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        parts, values, configuration = published.block_fp8()({str(e): matrix for e, matrix in enumerate(plain[name])})
        for key, part in ((name, "weight"), (f"{name}_scale_inv", "weight_scale_inv")):
            batch = torch.stack([parts[f"{expert}.{part}"] for expert in values])
            stored[key] = batch.mT if is_transposed else batch
        plain[name] = torch.stack(list(values.values()))
    quantized = published.save(source, tmp_path / "quantized", stored, configuration)
    model = neve.transformers.load(quantized, device=device, dtype=dtype_on(device))
    assert_like_eager(model, published.save(source, tmp_path / "plain", plain), rounds_inputs=True)


def test_modelopt_may_say_its_scheme_in_a_file_of_its_own(tmp_path):
    quantized, plain = published.write(saved("qwen2", tmp_path), tmp_path, published.modelopt_nvfp4())
    published.edit_config(quantized, quantization_config=None)
    (quantized / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert_like_eager(neve.transformers.load(quantized, device="cpu"), plain)


def test_a_plain_checkpoint_loads_with_neves_attention(device, tmp_path):
    model = neve.transformers.load(source := saved("qwen3_moe", tmp_path), device=device, dtype=dtype_on(device))
    assert model.config._attn_implementation == "neve"
    with torch.no_grad():
        assert_like_eager(model, source)


@pytest.mark.parametrize(
    ("configuration", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "does not read bitsandbytes checkpoints"),
        ({"quant_method": "gptq", "bits": 3}, "gptq checkpoints whose bits is 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "whose checkpoint_format is marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "whose version is gemv"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "whose quant_algo is w4a8_awq"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "whose format is marlin-24"),
    ],
)
def test_a_scheme_that_neve_lacks_is_refused_before_any_weight_is_read(tmp_path, configuration, message):
    transformers.AutoConfig.for_model("qwen2", **SIZES).save_pretrained(tmp_path)
    published.edit_config(tmp_path, quantization_config=configuration)
    with pytest.raises(neve.UnsupportedError, match=message):
        neve.transformers.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"self_attn.q_proj.scales": None}, ValueError, "cannot load .*0.self_attn.q_proj: its scales is not in"),
        ({"self_attn.q_proj.qzeros": None}, ValueError, "its qzeros is not in"),
        ({"self_attn.q_proj.qweight": None}, ValueError, "lacks model.layers.0.self_attn.q_proj.weight"),
        ({"mlp.experts.1.up_proj.qweight": None}, neve.UnsupportedError, "gate_up_proj of expert 1 is missing"),
        ({"self_attn.q_proj.pre_quant_scale": torch.ones(128)}, neve.UnsupportedError, "not read its pre_quant_scale"),
        ({"self_attn.q_proj.scales": torch.ones(2, 64)}, ValueError, "cannot load .*q_proj: scale"),
    ],
)
def test_a_damaged_checkpoint_is_refused(tmp_path, changes, error, message):
    quantized, _ = published.write(saved("qwen3_moe", tmp_path), tmp_path, published.int4("awq"))
    tensors = load_file(quantized / "model.safetensors") | {f"model.layers.0.{key}": x for key, x in changes.items()}
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, quantized / "model.safetensors")
    with pytest.raises(error, match=message):
        neve.transformers.load(quantized, device="cpu")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("qwen2", {"format": "int4"}),
        ("mixtral", {"format": "fp8", "activations": "fp8"}),
        ("qwen3_moe", {"format": "nvfp4"}),
        ("qwen3_moe", {"format": "fp8", "block": (128, 128), "activations": "fp8"}),
        ("gpt_oss", {"format": "mxfp4"}),
    ],
    ids=str,
)
def test_a_quantized_model_survives_saving(device, tmp_path, model_type, options):
    model, rounded, ids = tiny(model_type, dtype_on(device)), tiny(model_type, dtype_on(device)).float(), IDS.to(device)
    report = neve.nn.quantize_model(model.to(device), **options)
    assert report.left["lm_head"] == "it is skipped" and "model.layers.1.self_attn.q_proj" in report.taken
    block = options.get("block", {"int4": (1, 128), "fp8": (1, -1)}.get(options["format"]))
    for name, weight in rounded.named_parameters():
        if name.rpartition(".")[0] in report.taken and not name.endswith("bias"):
            is_transposed = model_type == "gpt_oss" and weight.dim() == 3
            for matrix in weight.data.mT if is_transposed else weight.data.view(-1, *weight.shape[-2:]):
                codes = neve.quantize(matrix.contiguous(), options["format"], block=block)
                matrix.copy_(neve.dequantize(codes, dtype=torch.float32))
    rounded.save_pretrained(tmp_path / "rounded")
    assert_like_eager(model, tmp_path / "rounded", "activations" in options)

    neve.transformers.accelerate(model)
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    loaded = neve.transformers.load(tmp_path / "saved", device=device)
    assert_same_bits(loaded(ids).logits, model(ids).logits)
    generated = [each.generate(ids, max_new_tokens=4, do_sample=False) for each in (loaded, model)]
    assert torch.equal(*generated)


def test_format_1_is_what_is_written_and_needs_neve(tmp_path):
    neve.nn.quantize_model(model := tiny("qwen3_moe"), "int4")
    model.save_pretrained(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert stated == {"quant_method": "neve", "version": 1}
    layers = ("self_attn.k_proj", "mlp.experts.up", "mlp.experts.down")
    keys = {f"model.layers.1.{layer}.{part}" for layer in layers for part in ("data", "scale", "_extra_state")}
    assert keys < load_file(tmp_path / "model.safetensors").keys()
    assert_same_bits(transformers.AutoModel.from_pretrained(tmp_path)(IDS)[0], model.model(IDS)[0])

    program = f"import transformers; transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})"
    without_neve = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert without_neve.returncode == 1 and "quantization type, got neve" in without_neve.stderr

    published.edit_config(tmp_path, quantization_config=stated | {"version": 2})
    with pytest.raises(ValueError, match="has neve's format 2; this release reads up to 1"):
        neve.transformers.load(tmp_path)


def test_experts_that_neve_does_not_know_are_left_alone():
    model = tiny("mixtral")
    model.model.layers[0].mlp.experts.act_fn = torch.nn.Mish()
    report = neve.nn.quantize_model(model, "int8")
    assert report.left["model.layers.0.mlp.experts"] == "its activation is none of neve's"
    assert "model.layers.1.mlp.experts" in report.taken
