"""Small models with random weights, against their own eager attention."""

import copy

import pytest
import torch

import neve
from tests.support.accuracy import assert_within_bound

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.no_memcheck

SMALL = {
    "vocab_size": 97, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.15, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
DECODER = {**SMALL, "num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
CONFIGS = {
    "llama": DECODER,
    "gemma2": {**DECODER, "sliding_window": 20, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24},
    "gpt_oss": {**DECODER, **EXPERTS, "sliding_window": 20, "experts_implementation": "eager"},
    "llama4_text": {**DECODER, "moe_layers": [], "intermediate_size_mlp": 64, "attention_chunk_size": 20},
}
LENGTH = 150


@pytest.fixture(autouse=True)
def registered():
    neve.transformers.register()
    with torch.no_grad():
        yield


def build(name, device, settings=None, auto=transformers.AutoModelForCausalLM):
    """With neve; and with eager attention in float32 and in neve's type. All have the same weights."""
    torch.manual_seed(0)
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    config = transformers.AutoConfig.for_model(name, **(settings or CONFIGS[name]))
    ours, plain = (
        auto.from_config(copy.deepcopy(config), attn_implementation=which, dtype=dtype).to(device).eval()
        for which in ("neve", "eager")
    )
    for key, parameter in ours.named_parameters():
        if key.endswith("sinks"):
            parameter.normal_(2, 1)
    plain.load_state_dict(ours.state_dict())
    return ours, copy.deepcopy(plain).float(), plain


def tokens(device):
    return torch.randint(2, 97, (3, LENGTH), device=device)


def padding_mask(side, device):
    lengths = [LENGTH] * 3 if side is None else [LENGTH, 41, 5]
    shown = torch.arange(LENGTH, device=device) < torch.tensor(lengths, device=device)[:, None]
    return shown.flip(1) if side == "left" else shown


def assert_agree(models, run):
    ours, exact, plain = map(run, models)
    if ours.dtype == torch.float32:
        torch.testing.assert_close(ours, plain, atol=2e-4, rtol=0)
    else:
        assert_within_bound(ours, exact.double(), plain)


@pytest.mark.parametrize("side", [None, "left", "right"])
@pytest.mark.parametrize("name", CONFIGS)
def test_a_prompt(device, name, side):
    models, ids, shown = build(name, device), tokens(device), padding_mask(side, device)
    assert_agree(models, lambda model: model(ids, attention_mask=shown.long() if side else None).logits[shown])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("side", [None, "left"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_chunks_and_single_tokens_after_a_cache(device, name, side, static):
    models, ids, shown = build(name, device), tokens(device), padding_mask(side, device)

    def run(model):
        cache = transformers.StaticCache(model.config, 200) if static else None
        logits = []
        for first, end in ((0, 10), (10, 120), (120, 148), (148, 149), (149, 150)):
            mask = shown[:, :end].long() if side else None
            result = model(ids[:, first:end], attention_mask=mask, past_key_values=cache, use_cache=True)
            cache = result.past_key_values
            logits.append(result.logits)
        return torch.cat(logits, 1)[shown]

    assert_agree(models, run)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_generation_gives_the_same_tokens(name, cache):
    (ours, _, plain), ids, shown = build(name, "cpu"), tokens("cpu"), padding_mask("left", "cpu")
    options = {"attention_mask": shown.long(), "max_new_tokens": 6, "do_sample": False, "cache_implementation": cache}
    assert torch.equal(ours.generate(ids, **options), plain.generate(ids, **options))


def test_packed_sequences_do_not_see_each_other(device):
    models, ids = build("gemma2", device), tokens(device)
    positions = torch.arange(LENGTH, device=device)[None] % 64
    assert_agree(models, lambda model: model(ids, position_ids=positions, use_cache=False).logits)


@pytest.mark.parametrize("side", [None, "right"])
def test_an_encoder(device, side):
    models = build("bert", device, SMALL, transformers.AutoModel)
    ids, shown = tokens(device), padding_mask(side, device)
    assert_agree(models, lambda model: model(ids, attention_mask=shown.long() if side else None)[0][shown])


@pytest.mark.parametrize("mask_dtype", [None, torch.bool, torch.float32])
def test_a_position_bias_is_added(mask_dtype):
    (q, k, v), bias = torch.randn(3, 2, 4, 9, 16), torch.randn(1, 9, 9, 4).permute(0, 3, 1, 2)
    shown = torch.arange(9).expand(2, 1, 9, 9) < (7 if mask_dtype else 9)
    mask = {None: None, torch.bool: shown, torch.float32: shown.float().log()}[mask_dtype]
    out, _ = transformers.AttentionInterface()["neve"](None, q, k, v, mask, is_causal=False, position_bias=bias)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias + shown.float().log())
    torch.testing.assert_close(out, expected.transpose(1, 2))


def test_padding_and_a_window_make_no_square_mask(monkeypatch):
    masks = []

    def attention(*arguments, mask, **options):
        masks.append((mask.shape, options["causal"], options["window"]))
        return neve.attention(*arguments, mask=mask, **options)

    monkeypatch.setattr(neve.transformers, "attention", attention)
    build("gemma2", "cpu")[0](tokens("cpu"), attention_mask=padding_mask("left", "cpu").long())
    assert masks == [((3, 1, 1, LENGTH), True, (19, None)), ((3, 1, 1, LENGTH), True, (None, None))]


def test_what_would_change_the_result_is_refused():
    model = build("llama", "cpu", {**DECODER, "attention_dropout": 0.1})[0]
    with pytest.raises(neve.UnsupportedError, match="no dropout"):
        model.train()(tokens("cpu"))
    with pytest.raises(neve.UnsupportedError, match="LlamaAttention passes `cu_seq_lens_q`"):
        model.eval()(tokens("cpu"), cu_seq_lens_q=torch.tensor([0, 50, LENGTH]))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_gradients_of_a_padded_batch(device, name):
    models, ids, shown = build(name, device), tokens(device), padding_mask("right", device)

    @torch.enable_grad()
    def gradient(model):
        loss = model(ids, attention_mask=shown.long(), labels=ids.where(shown, -100)).loss
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    assert_agree(models, gradient)
