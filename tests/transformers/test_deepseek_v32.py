"""DeepSeek V3.2 with its indexer, its paged caches and its sparse attention on neve, against transformers' own."""

import functools

import pytest
import torch

import neve

transformers = pytest.importorskip("transformers")
modeling = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")

REQUESTS, PROMPT, STEPS, PAGE_SIZE, PAGES = 2, 70, 4, 16, 5


def build(chosen):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "deepseek_v32", vocab_size=200, hidden_size=128, intermediate_size=128, num_hidden_layers=2,
        first_k_dense_replace=2, num_attention_heads=4, num_key_value_heads=4, q_lora_rank=64, index_n_heads=16,
        index_topk=chosen, initializer_range=0.1,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").bfloat16().eval()


class SparseAttention:
    """Takes the place of a layer's `forward`. The heads' keys and values are absorbed into queries and outputs."""

    def __init__(self, layer, is_packed):
        weight = layer.o_proj.weight
        self.layer, self.length = layer, 0
        self.page_table = torch.randperm(REQUESTS * PAGES, device=weight.device).view(REQUESTS, PAGES)
        zeros = functools.partial(weight.new_zeros, REQUESTS * PAGES, PAGE_SIZE)
        self.index_keys = zeros(layer.indexer.head_dim)
        self.caches = (zeros(656, dtype=torch.uint8), None) if is_packed else (zeros(512), zeros(64))

    def __call__(self, hidden_states, position_embeddings, **_):
        layer, device, (_, queries, _) = self.layer, hidden_states.device, hidden_states.shape
        positions, self.length = self.length + torch.arange(queries, device=device), self.length + queries
        slots = (self.page_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE).flatten()
        pages = self.page_table, torch.full([REQUESTS], self.length, device=device)
        q_offsets = torch.arange(REQUESTS + 1, device=device) * queries

        compressed = layer.q_a_layernorm(layer.q_a_proj(hidden_states))
        q, weights = self.index(hidden_states, compressed, position_embeddings, slots)
        scores = neve.index_scores(q, weights, self.index_keys, *pages, q_offsets=q_offsets)
        indices = neve.top_k_indices(scores, layer.indexer.index_topk)

        q, q_rope = layer.q_b_proj(compressed).unflatten(-1, (layer.num_heads, -1)).split(128, -1)
        latent, rope = layer.kv_a_proj_with_mqa(hidden_states).split(512, -1)
        rotated = modeling.apply_rotary_pos_emb_interleave(q_rope, rope[:, :, None], *position_embeddings, None, 2)
        q_rope, rope = (x.flatten(0, 1) for x in rotated)
        neve.append_latent_(*self.caches, layer.kv_a_layernorm(latent).flatten(0, 1), rope[:, 0], slots)
        to_keys, to_values = layer.kv_b_proj.weight.unflatten(0, (layer.num_heads, -1)).split(128, 1)
        q_latent = torch.einsum("thd,hdl->thl", q.flatten(0, 1), to_keys)
        out = neve.mla_attention(
            q_latent, q_rope, *self.caches, *pages, q_offsets=q_offsets, scale=layer.scaling, indices=indices
        )
        return layer.o_proj(torch.einsum("thl,hdl->thd", out, to_values).reshape(REQUESTS, queries, -1)), None

    def index(self, hidden_states, compressed, angles, slots):
        """Stores the indexer's new keys, and returns its queries and weights."""
        indexer = self.layer.indexer
        q = indexer.wq_b(compressed).unflatten(-1, (indexer.n_heads, -1))
        k = indexer.k_norm(indexer.wk(hidden_states))[:, :, None]
        q[..., :64], k[..., :64] = modeling.apply_rotary_pos_emb(q[..., :64], k[..., :64], *angles, unsqueeze_dim=2)
        neve.append_latent_(self.index_keys, None, k.flatten(0, 2), None, slots)
        return q.flatten(0, 1), indexer.weights_proj(hidden_states.to(indexer.weights_proj.weight)).flatten(0, 1)


@torch.no_grad()
def logits_of(model):
    tokens = torch.randint(200, (REQUESTS, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))
    return model(tokens.to(model.device), use_cache=False).logits.float().cpu()


@torch.no_grad()
def logits_on_neve(model, is_packed=False):
    """Those of the prompts, and of the steps of decoding after them."""
    for block in model.model.layers:
        block.self_attn.forward = SparseAttention(block.self_attn, is_packed)
    tokens = torch.randint(200, (REQUESTS, PROMPT + STEPS), generator=torch.Generator().manual_seed(0))
    steps = [x.to(model.device).split([PROMPT, *[1] * STEPS], 1) for x in (tokens, torch.arange(PROMPT + STEPS)[None])]
    results = [model(own, position_ids=places, use_cache=False).logits for own, places in zip(*steps, strict=True)]
    return torch.cat(results, 1).float().cpu()


def through_fp8(module, inputs, latent):
    runs = latent.float().unflatten(-1, (-1, 128))
    scales = runs.abs().amax(-1, keepdim=True) / 448
    return ((runs / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2).to(latent)


def test_float32_matches():
    torch.testing.assert_close(logits_on_neve(build(24).float()), logits_of(build(24).float()), atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_bfloat16_is_as_close_as_transformers_own(is_packed):
    """Rounding changes a few choices of keys in either, so the median token's errors are compared."""
    models = [build(24).float(), build(24), build(1000)]
    for block in (block for model in models if is_packed for block in model.model.layers):
        block.self_attn.kv_a_layernorm.register_forward_hook(through_fp8)
    exact, *others = *(logits_of(model.cuda()) for model in models), logits_on_neve(build(24).cuda(), is_packed)
    plain, dense, ours = ((logits - exact)[:, 24:].norm(dim=-1).median() for logits in others)
    assert ours <= 2 * plain < dense / 2
