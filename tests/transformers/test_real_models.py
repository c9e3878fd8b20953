"""Trained models against transformers' eager attention. Without a network, NEVE_TEST_PYTHIA can name a folder."""

import os

import pytest
import torch

import neve
from tests.support.batches import Batch
from tests.support.decoding import counted_steps, decoded_logits
from tests.support.models import PARAGRAPH, SMOLLM2, record_smollm2_attention, recording

transformers = pytest.importorskip("transformers")

from tests.transformers import published  # noqa: E402

pytestmark = [pytest.mark.no_memcheck, pytest.mark.model]
PYTHIA = os.environ.get("NEVE_TEST_PYTHIA", "EleutherAI/pythia-14m")
PROMPTS = [
    "The capital of France is",
    "One",
    "Snow that has lasted through a summer turns granular, and under the weight of later winters it slowly becomes",
]
# Each form's writer, and the most that it may multiply the perplexity by. The matrices are 576 wide, so groups are 64.
FORMS = {
    "awq": (published.int4("awq"), 1.7),
    "gptq": (published.int4("gptq"), 1.7),
    "gptq-act-order": (published.int4("gptq", act_order=True), 1.7),
    "block-fp8": (published.block_fp8(), 1.05),
    "modelopt-nvfp4": (published.modelopt_nvfp4(), 1.4),
    "W4A16": (published.compressed_tensors("W4A16", group_size=64), 1.7),
    "W8A16": (published.compressed_tensors("W8A16", group_size=64), 1.05),
    "W8A8": (published.compressed_tensors("W8A8"), 1.3),
    "FP8_DYNAMIC": (published.compressed_tensors("FP8_DYNAMIC"), 1.1),
    "NVFP4": (published.compressed_tensors("NVFP4"), 1.4),
    "MXFP4A16": (published.compressed_tensors("MXFP4A16"), 2.0),
}


def load_plain(name, device, dtype, attention="eager"):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=attention).to(
        device
    )


def generate(model, name, count):
    """The padded prompts with their continuations, the prompts' length, and each row's padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(model.device)
    tokens = model.generate(**batch, max_new_tokens=count, do_sample=False, eos_token_id=None)
    return tokens.cpu(), batch.input_ids.shape[1], (batch.attention_mask == 0).sum(1).tolist()


def test_smollm2_gives_eagers_tokens_on_the_cpu():
    ours = neve.transformers.load(SMOLLM2, device="cpu", dtype=torch.float32)
    with counted_steps(frozen=False) as steps:
        tokens = generate(ours, SMOLLM2, 20)[0]
    assert steps == {"recorded": 1, "replayed": 19}
    assert torch.equal(tokens, generate(load_plain(SMOLLM2, "cpu", torch.float32), SMOLLM2, 20)[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"), [(SMOLLM2, torch.bfloat16), (SMOLLM2, torch.float16), (PYTHIA, torch.float16)],
    ids=["smollm2-bfloat16", "smollm2-float16", "pythia"],
)  # fmt: skip
def test_a_model_gives_eagers_tokens_on_the_gpu(name, dtype):
    ours = neve.transformers.load(name, dtype=dtype)
    with counted_steps() as steps:
        texts = generate(ours, name, 48)
    assert steps == {"recorded": 1, "replayed": 47}
    exact = decoded_logits(load_plain(name, "cuda", torch.float32), *texts)
    error = (decoded_logits(ours, *texts) - exact).abs()
    # Eager attention overflows in float16 on Pythia, so torch's fused attention sets the bound.
    plain_error = (decoded_logits(load_plain(name, "cuda", dtype, "sdpa"), *texts) - exact).abs()
    assert error.max() <= 2 * plain_error.max() and error.mean() <= 2 * plain_error.mean()

    # Greedy tokens agree, but where two logits lie closer than 16 bits can tell them apart.
    shortfall = exact.amax(-1) - exact.gather(-1, texts[0][:, texts[1] :, None])[..., 0]
    print(
        f"{(shortfall == 0).sum()} of {shortfall.numel()} tokens; errors {error.mean():.3f}, {plain_error.mean():.3f}"
    )
    assert (shortfall <= 2 * plain_error.amax(-1)).all() and (shortfall == 0).float().mean() >= 0.9


@torch.no_grad()
def perplexity(model):
    """Of a paragraph, whose last tokens are decoded one by one."""
    ids = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(PARAGRAPH, return_tensors="pt").input_ids
    prompt = ids.shape[1] - (100 if model.device.type == "cuda" else 2)
    first = model(ids[:, : prompt - 1].to(model.device)).logits.float().cpu()
    return torch.nn.functional.cross_entropy(
        torch.cat([first, decoded_logits(model, ids, prompt)], 1)[0], ids[0, 1:]
    ).exp()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    model = load_plain(SMOLLM2, "cpu", torch.float32)
    model.save_pretrained(folder := tmp_path_factory.mktemp("smollm2"))
    return folder, perplexity(model)


@pytest.mark.parametrize("form", FORMS)
def test_the_perplexity_of_smollm2_in_each_form(source, form, device, tmp_path):
    if device == "cpu" and form not in ("gptq-act-order", "block-fp8", "W4A16"):
        pytest.skip("the references would take minutes for all the forms")
    (folder, baseline), (writer, most) = source, FORMS[form]
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    quantized, plain = published.write(folder, tmp_path, writer)
    model, rounded = neve.transformers.load(quantized, device=device, dtype=dtype), load_plain(plain, device, dtype)
    with counted_steps(frozen=False) as steps:
        result = perplexity(model)
    print(f"{form}: {result:.2f} against {baseline:.2f}")
    assert isinstance(model.model.layers[0].mlp.up_proj, neve.nn.QuantizedLinear) and steps["replayed"]
    assert 0.95 < result / baseline < most
    # transformers runs the same values. Only neve rounds the layers' inputs, where the checkpoint asks for that.
    assert abs(result / perplexity(rounded) - 1) < (0.05 if model.model.layers[0].mlp.up_proj.activations else 0.02)


@pytest.fixture(scope="module")
def recorded():
    return recording("attention", record_smollm2_attention)


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("queries", [1, 4, 500])
def test_recorded_smollm2_activations(recorded, device, queries, cache_dtype):
    """Real keys have outlying channels and a first token that takes most of the weight, which random ones lack."""
    q, k, v = zip(*recorded, strict=True)
    cached = ([x.to(device, cache_dtype) for x in side] for side in (k, v))
    Batch([x[-queries:].to(device) for x in q], *cached).check()
