"""The decoder against transformers' own models."""

import copy
import dataclasses

import pytest
import torch
from click.testing import CliRunner
from torch.utils import _pytree as pytree

import neve
from neve.bench import model as benchmark
from neve.bench.model_cases import SUITES, ModelCase
from tests.support.dry_run import dry_run
from tests.support.gpus import H100
from tests.support.models import SMOLLM2

transformers = pytest.importorskip("transformers")

from engine import Engine, generate, main  # noqa: E402
from model import decoder_of  # noqa: E402

pytestmark = pytest.mark.no_memcheck

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "head_dim": 64, "vocab_size": 50}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True}),
    "llama3": ("Llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}}),
    "qwen3": ("Qwen3", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 1.5}}),
    "experts": ("Qwen3Moe", {**EXPERTS, "norm_topk_prob": True}),
    "some experts": ("Qwen3Moe", {**EXPERTS, "mlp_only_layers": [0]}),
}


def small_model(family, **changes):
    name, options = FAMILIES[family]
    config = getattr(transformers, f"{name}Config")(
        **SIZES | options | changes, num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=256,
        initializer_range=0.1, eos_token_id=3,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for weight in model.requires_grad_(False).parameters():
        weight.copy_((weight if weight.dim() > 1 else 1 + torch.randn_like(weight) / 4).bfloat16())
    return model


def in_dtype(model, dtype):
    """Without rounding the buffer of RoPE's frequencies."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


@torch.inference_mode()
def their_logits(model, texts, steps):
    rows = [model(torch.tensor([text], device=model.device)).logits[0, -steps:] for text in texts]
    return torch.stack(rows).double().cpu()


def our_logits(decoder, texts, steps):
    """Prompts come in two chunks, beside requests that are idle or decoding. Then all decode."""
    engine, prompts = Engine(decoder, [len(text) for text in texts]), [text[: 1 - steps] for text in texts]
    engine.step([prompt[: len(prompt) // 2] for prompt in prompts])
    rows = [engine.step([prompt[len(prompt) // 2 :] for prompt in prompts])]
    rows += [engine.step([[text[step]] for text in texts]) for step in range(1 - steps, 0)]
    return torch.stack(rows, 1).double().cpu()


def greedy(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    generated = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return generated[0, len(prompt) :].tolist()


def random_texts(*lengths):
    return [torch.randint(4, 50, [length]).tolist() for length in lengths]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_tokens_in_float32(family, tmp_path):
    (model := small_model(family)).save_pretrained(tmp_path)
    decoder, texts = (
        decoder_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "cpu"),
        random_texts(60, 6, 23),
    )
    torch.testing.assert_close(our_logits(decoder, texts, 6), their_logits(model, texts, 6), atol=1e-4, rtol=0)
    assert generate(decoder, texts, 12, end_tokens=[3], chunk=17, temperature=0) == [
        greedy(model, x, 12) for x in texts
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_on_the_gpu_under_a_graph(family):
    model, texts = small_model(family), random_texts(200, 20, 23, 77)
    exact, rounded = their_logits(model, texts, 20), in_dtype(model, torch.bfloat16)
    plain = (their_logits(copy.deepcopy(rounded).cuda(), texts, 20) - exact).abs()
    error = (our_logits(decoder_of(rounded, "cuda"), texts, 20) - exact).abs()
    # Rounding now and then changes a token's experts, in either, and then the error is as large as a logit.
    assert error.median() <= 2 * plain.median() and ("experts" in family or error.max() <= 2 * plain.max())


@pytest.mark.parametrize("family", ["llama3", "experts"])
def test_fp8_stays_close(device, family):
    model, texts = small_model(family), random_texts(60, 10, 23)
    exact = their_logits(model, texts, 10)
    error = (our_logits(decoder_of(in_dtype(model, torch.bfloat16), device, fp8=True), texts, 10) - exact).abs()
    assert 0.02 < error.median() / exact.abs().median() < 0.2


def test_sampling_depends_on_the_seed_and_not_on_the_chunks():
    decoder, texts = decoder_of(small_model("llama"), "cpu"), random_texts(30, 9)
    first, chunked, other = (
        generate(decoder, texts, 10, temperature=2.0, top_p=0.95, seed=seed, chunk=chunk)
        for seed, chunk in ((1, 64), (1, 7), (2, 64))
    )
    assert first == chunked != other


def test_what_is_refused():
    with pytest.raises(neve.UnsupportedError, match="biases"):
        decoder_of(small_model("llama", attention_bias=True), "cpu")
    decoder = decoder_of(small_model("llama"), "cpu")
    for prompts, reason in (([[5], []], "prompt 2 is empty"), ([[5] * 250], "exceeds the model's 256 positions")):
        with pytest.raises(ValueError, match=reason):
            generate(decoder, prompts, 10)


def test_the_benchmarks_step_is_a_llamas():
    sizes = {
        "layers": 2,
        "hidden": 128,
        "intermediate": 192,
        "heads": 4,
        "kv_heads": 2,
        "head_dim": 64,
        "vocabulary": 50,
    }
    inputs = benchmark.draw_inputs(ModelCase("small", 2, 40, 40, **sizes), "cpu")
    model = small_model("llama", tie_word_embeddings=False, rms_norm_eps=benchmark.EPS, rope_theta=benchmark.THETA)
    stacked = [
        inputs.decoder.embedding,
        *(
            getattr(x, name)
            for x in inputs.decoder.layers
            for name in (*inputs.case.matrices, "attention_norm", "mlp_norm")
        ),
        inputs.decoder.norm,
        inputs.decoder.head,
    ]
    torch.nn.utils.vector_to_parameters(torch.cat([x.flatten() for x in stacked]).float(), model.parameters())
    exact = their_logits(model, inputs.batch.tokens.view(2, 40).tolist(), 1)[:, 0]
    last = {name: getattr(inputs.batch, name)[39::40] for name in ("tokens", "positions", "slots")}
    decoding = dataclasses.replace(inputs, batch=dataclasses.replace(inputs.batch, **last, q_offsets=None))
    for step in (inputs, decoding):
        assert (benchmark.neve_call(step)() - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize("case", SUITES["step"][::2], ids=lambda case: case.name)
def test_the_floor_of_a_step_is_the_bytes_that_it_reads(case):
    sizes = {"layers": 1, "hidden": 256, "intermediate": 128, "heads": 2, "kv_heads": 1, "context": 32}
    inputs = benchmark.draw_inputs(small := dataclasses.replace(case, **sizes, experts=case.top_k * 2), "cpu")
    assert benchmark.neve_call(inputs)().isfinite().all()
    (layer,) = inputs.decoder.layers
    dense, mlp = (
        sum(x.nbytes for x in pytree.tree_leaves(matrices) if x is not None)
        for matrices in ((layer.qkv, layer.output, layer.router), (layer.gate_up, layer.down))
    )
    assert small.bytes == inputs.caches.nbytes + dense + mlp // (2 if case.experts else 1)


@pytest.mark.nvcc
@pytest.mark.parametrize(
    ("experts", "after_attention"),
    [(0, ["streamed_linear"] * 3), (16, ["streamed_linear"] * 2 + ["moe_route"] + ["streamed_experts"] * 2)],
)
def test_the_launches_of_a_decoding_layer(monkeypatch, experts, after_attention):
    monkeypatch.delenv("NVCC_APPEND_FLAGS", raising=False)  # The compile tests then have these modules.
    sizes = {"layers": 1, "hidden": 256, "intermediate": 128, "vocabulary": 0, "normalizes_heads": True}
    inputs = benchmark.draw_inputs(ModelCase("small", 1, 1, 32, **sizes, experts=experts, top_k=2), "cpu")
    with dry_run(H100) as launches:
        benchmark.neve_call(inputs)()
    assert [launched.kernel.name for launched in launches] == ["streamed_qkv", "paged_attention", *after_attention]


@pytest.mark.model
def test_smollm2(device):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompts = ["The capital of France is", "One", "Snow that has lasted through a summer turns granular, and under it"]
    prompts = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(prompts).input_ids
    theirs = [greedy(model, prompt, 12) for prompt in prompts]
    texts, steps = (
        [[*x, *y[: min(map(len, theirs))]] for x, y in zip(prompts, theirs, strict=True)],
        min(map(len, theirs)),
    )
    exact = their_logits(model, texts, steps)
    if device == "cpu":
        decoder = decoder_of(model, device)
        assert generate(decoder, prompts, 12, end_tokens=[model.config.eos_token_id], chunk=8, temperature=0) == theirs
        torch.testing.assert_close(our_logits(decoder, texts, steps), exact, atol=1e-3, rtol=0)
        return
    rounded = in_dtype(model, torch.bfloat16)
    error = (our_logits(decoder_of(rounded, device), texts, steps) - exact).abs()
    plain = (their_logits(rounded.cuda(), texts, steps) - exact).abs()
    assert error.max() <= 2 * plain.max() and error.mean() <= 2 * plain.mean()


@pytest.mark.model
def test_the_command(tmp_path):
    printed = CliRunner().invoke(main, [SMOLLM2, "The capital of France is", "1, 2, 3,", "--max-new-tokens=5"])
    assert printed.stdout.startswith("The capital of France is Paris") and "\n1, 2, 3, 4, 5" in printed.stdout
    printed = CliRunner().invoke(main, [SMOLLM2, "1, 2, 3,", "--max-new-tokens=5", "--fp8"])
    assert printed.stdout.startswith("1, 2, 3, 4, 5")
    transformers.GPT2Config().save_pretrained(tmp_path)
    refused = CliRunner().invoke(main, [str(tmp_path), "Fine"])
    assert refused.exit_code == 1 and "not gpt2" in refused.stderr
