"""The example against transformers' eager attention. Without a network, NEVE_TEST_PYTHIA can name a folder."""

import os

import pytest
import torch
from click.testing import CliRunner

from tests.support.batches import Batch
from tests.support.models import SMOLLM2, recording

transformers = pytest.importorskip("transformers")

from examples import generate as example  # noqa: E402

PYTHIA = os.environ.get("NEVE_TEST_PYTHIA", "EleutherAI/pythia-14m")
PROMPTS = [
    "The capital of France is",
    "One",
    "Snow that has lasted through a summer turns granular, and under the weight of later winters it slowly becomes",
]
pytestmark = pytest.mark.no_memcheck


def load_eager(name, device, dtype):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager").to(device)


def tokenize(name):
    return transformers.AutoTokenizer.from_pretrained(name)(PROMPTS).input_ids


def eager_continuation(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    generated = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False)
    return generated[0, len(prompt) :].tolist()


@torch.inference_mode()
def eager_logits(model, prompts, continuations):
    """[requests, steps, vocabulary], each step having seen the given tokens."""
    texts = [prompt + tokens[:-1] for prompt, tokens in zip(prompts, continuations, strict=True)]
    return torch.stack(
        [model(torch.tensor([text], device=model.device)).logits[0, -len(continuations[0]) :] for text in texts]
    )


def paged_logits(model, prompts, continuations):
    cache = example.PagedCache([len(prompt) + len(continuations[0]) for prompt in prompts], model.device)
    feeds = [prompts, *([[token] for token in tokens] for tokens in zip(*continuations, strict=True))]
    return torch.stack([example.step(model, cache, feed) for feed in feeds[:-1]], dim=1)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {}),
        ("Gemma2", {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4}),
        ("GptOss", {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_small_random_models_give_eager_logits_and_tokens(family, options, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 12}
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.3, eos_token_id=3, **options
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    ours, eager = example.load_model(tmp_path, "cpu", torch.float32), load_eager(tmp_path, "cpu", torch.float32)
    prompts = [torch.randint(4, 12, [length]).tolist() for length in (30, 1, 16, 7)]
    assert example.generate(ours, prompts, 20) == [eager_continuation(eager, prompt, 20) for prompt in prompts]
    forced = torch.randint(12, (4, 20)).tolist()
    torch.testing.assert_close(
        paged_logits(ours, prompts, forced), eager_logits(eager, prompts, forced), atol=1e-3, rtol=0
    )


@pytest.mark.model
def test_smollm2_on_the_cpu():
    ours, eager = example.load_model(SMOLLM2, "cpu", torch.float32), load_eager(SMOLLM2, "cpu", torch.float32)
    prompts = tokenize(SMOLLM2)
    continuations = example.generate(ours, prompts, 20)
    assert continuations == [eager_continuation(eager, prompt, 20) for prompt in prompts]
    shortest = min(map(len, continuations))
    forced = [tokens[:shortest] for tokens in continuations]
    torch.testing.assert_close(
        paged_logits(ours, prompts, forced), eager_logits(eager, prompts, forced), atol=1e-3, rtol=0
    )


@pytest.mark.model
def test_the_command_prints_each_text_and_names_a_bad_prompt():
    printed = CliRunner().invoke(example.main, [SMOLLM2, "The capital of France is", "1, 2, 3,", "--max-new-tokens=5"])
    assert printed.stdout.startswith("The capital of France is Paris") and "\n1, 2, 3, 4, 5" in printed.stdout
    for prompt, reason in (("", "prompt 2 is empty"), ("word " * 9000, "prompt 2 and --max-new-tokens exceed")):
        refused = CliRunner().invoke(example.main, [SMOLLM2, "Fine", prompt])
        assert refused.exit_code == 2 and reason in refused.stderr


@pytest.mark.gpu
@pytest.mark.model
def test_pythia_on_the_gpu():
    ours, exact = example.load_model(PYTHIA, "cuda", torch.float16), load_eager(PYTHIA, "cuda", torch.float64)
    # Eager attention overflows in float16 on this model, so torch's fused attention sets the bound.
    plain = transformers.AutoModelForCausalLM.from_pretrained(PYTHIA, dtype=torch.float16, attn_implementation="sdpa")
    prompts = tokenize(PYTHIA)
    continuations = example.generate(ours, prompts, 24)
    exact_logits = eager_logits(exact, prompts, continuations)
    error = (paged_logits(ours, prompts, continuations) - exact_logits).abs()
    plain_error = (eager_logits(plain.cuda(), prompts, continuations) - exact_logits).abs()
    assert error.max() <= 2 * plain_error.max() and error.mean() <= 2 * plain_error.mean()

    # Greedy tokens agree, but where two logits lie closer than float16 can tell them apart.
    chosen = exact_logits.gather(-1, torch.tensor(continuations, device="cuda")[..., None])[..., 0]
    shortfall = exact_logits.amax(-1) - chosen
    assert (shortfall <= 2 * plain_error.amax(-1)).all() and (shortfall == 0).float().mean() >= 0.9


def record_attention_inputs(layers):
    """SmolLM2's queries, keys and values in those layers, for a text of 500 tokens."""
    text = " ".join(
        f"Entry {i}: the glacier moved {i * i % 97} metres, and the snow above it turned to ice." for i in range(30)
    )
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text).input_ids[:500]
    recorded = []

    class Recorder(example.PagedCache):
        def attend(self, layer, q, k, v, **options):
            if layer.layer_idx in layers:
                recorded.append([x.bfloat16() for x in (q, k, v)])
            return super().attend(layer, q, k, v, **options)

    example.step(example.load_model(SMOLLM2, "cpu", torch.float32), Recorder([500], torch.device("cpu")), [tokens])
    return recorded


@pytest.fixture(scope="module")
def recorded():
    return recording("attention", lambda: record_attention_inputs({0, 1, 11, 20, 29}))


@pytest.mark.model
@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("queries", [1, 4, 500])
def test_recorded_smollm2_activations(recorded, device, queries, cache_dtype):
    """Real keys have outlying channels and a first token that takes most of the weight, which random ones lack."""
    q, k, v = zip(*recorded, strict=True)
    cached = ([x.to(device, cache_dtype) for x in side] for side in (k, v))
    Batch([x[-queries:].to(device) for x in q], *cached).check()
