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
    "mistral": {**DECODER, "sliding_window": 20},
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


@pytest.mark.parametrize("told_by", ["positions", "offsets", "positions and ones", "positions and padding"])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_samples_give_their_own_logits(device, monkeypatch, name, told_by):
    (ours, *others), ids, lengths = build(name, device), tokens(device)[:1], [70, 1, 49, 30]
    packed = {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None].to(device)}
    if told_by == "offsets":
        offsets = torch.tensor([0, *lengths], device=device).cumsum(0).int()
        packed |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 70, "max_length_k": 70}
    shown = LENGTH - 10 * told_by.endswith("padding")
    if " and " in told_by:
        packed["attention_mask"] = (torch.arange(LENGTH, device=device) < shown).long()[None]
    if shown == LENGTH:
        monkeypatch.setattr(neve, "attention", lambda *_, **__: pytest.fail("this needs no mask"))

    def run(model):
        if model is ours:
            return model(ids, **packed).logits[:, :shown]
        return torch.cat([model(sample).logits for sample in ids.split(lengths, 1)], 1)[:, :shown]

    assert_agree((ours, *others), run)


@pytest.mark.parametrize("case", ["padded", "packed"])
def test_a_model_compiles_whole(case):
    torch.compiler.reset()
    (ours, _, _), ids, shown = build("mistral", "cpu"), tokens("cpu"), padding_mask("left", "cpu")
    given = {"attention_mask": shown.long()} if case == "padded" else {"position_ids": torch.arange(LENGTH)[None] % 64}
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(ids, **given).logits[shown], ours(ids, **given).logits[shown])


@pytest.mark.parametrize("name", ["bloom", "mpnet", "mpt"])
def test_a_model_that_attends_by_itself_says_so_and_keeps_its_masks(name):
    with pytest.warns(UserWarning, match="keeps its eager attention, as it computes attention by itself"):
        models = build(name, "cpu", SMALL, transformers.AutoModel)
    ids, shown = tokens("cpu"), padding_mask("right", "cpu")
    assert_agree(models, lambda model: model(ids, attention_mask=shown.long())[0][shown])


def test_a_model_that_edits_its_mask_gets_eagers():
    ours, _, plain = build("llama", "cpu")

    def hide_first_key(layer, arguments, options):
        options["attention_mask"][:, :, 1:, 0] -= 1e4

    for model in (ours, plain):
        model.model.layers[1].register_forward_pre_hook(hide_first_key, with_kwargs=True)
    ids = tokens("cpu")
    torch.testing.assert_close(ours(ids).logits, plain(ids).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("head_dim", [100, 58])
def test_any_head_dim(device, head_dim):
    models, ids = build("llama", device, {**DECODER, "head_dim": head_dim}), tokens(device)
    assert_agree(models, lambda model: model(ids).logits)


def test_odd_head_dims_and_strided_keys(device):
    q, k, v = torch.randn(3, 2, 4, 59, 59, device=device).bfloat16()
    out, _ = transformers.AttentionInterface()["neve"](None, q, k.mT, v, None, is_causal=True)
    exact, plain = (
        torch.nn.functional.scaled_dot_product_attention(q.to(dtype), k.mT.to(dtype), v.to(dtype), is_causal=True)
        for dtype in (torch.float64, torch.bfloat16)
    )
    assert_within_bound(out.transpose(1, 2), exact, plain)


def test_a_float32_model_under_autocast_trains(device):
    (ours, exact, plain), ids = build("llama", device), tokens(device)

    @torch.enable_grad()
    def gradient(model):
        with torch.autocast(device, torch.bfloat16, enabled=model is not exact):
            loss = model.float()(ids, labels=ids).loss
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    assert_within_bound(gradient(ours), gradient(exact).double(), gradient(plain))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_a_float32_model_on_a_gpu_gets_torchs_attention(name):
    (ours, exact, _), ids, shown = build(name, "cuda"), tokens("cuda"), padding_mask("left", "cuda")
    with pytest.warns(UserWarning, match="this torch.float32 model runs torch's"):
        assert_agree((ours.float(), exact, exact), lambda model: model(ids, attention_mask=shown.long()).logits[shown])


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
        return attend(*arguments, mask=mask, **options)

    attend = neve.attention
    monkeypatch.setattr(neve, "attention", attention)
    build("gemma2", "cpu")[0](tokens("cpu"), attention_mask=padding_mask("left", "cpu").long())
    assert masks == [((3, 1, 1, LENGTH), True, (19, None)), ((3, 1, 1, LENGTH), True, (None, None))]


def test_dropout_zeroes_its_share_of_the_weights_and_scales_the_rest():
    neve.transformers.register()
    q, v = torch.zeros(1, 1, 64, 64), torch.eye(64)[None, None]
    for softcap in (None, 5.0):
        out, _ = transformers.AttentionInterface()["neve"](None, q, q, v, None, 0.25, is_causal=False, softcap=softcap)
        assert 0.22 < (out == 0).float().mean() < 0.28
        torch.testing.assert_close(out[out != 0].unique(), torch.tensor([1 / 48]))


@torch.enable_grad()
def test_a_position_bias_gets_its_gradient():
    neve.transformers.register()
    (q, k, v), bias = torch.randn(3, 1, 2, 9, 16), torch.randn(1, 2, 9, 9, requires_grad=True)
    out, _ = transformers.AttentionInterface()["neve"](None, q, k, v, None, is_causal=False, position_bias=bias)
    wanted = (q @ k.mT / 4 + bias).softmax(-1) @ v
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), bias) for x in (out, wanted)))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_gradients_of_a_padded_batch(device, name):
    models, ids, shown = build(name, device), tokens(device), padding_mask("right", device)

    @torch.enable_grad()
    def gradient(model):
        loss = model(ids, attention_mask=shown.long(), labels=ids.where(shown, -100)).loss
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    assert_agree(models, gradient)
