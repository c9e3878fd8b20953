"""Routing and the layer together, against transformers' blocks with random weights."""

import copy

import pytest
import torch

import neve
from tests.support.accuracy import assert_within_bound

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.no_memcheck


def qwen3(block, x, logits):
    weights, ids = neve.moe_route(logits, 4)
    return neve.moe(x, block.experts.gate_up_proj, block.experts.down_proj, weights, ids)


def deepseek_v3(block, x, logits):
    bias = block.gate.e_score_correction_bias
    weights, ids = neve.moe_route(logits, 4, score="sigmoid", bias=bias, groups=4, top_groups=2, scale=2.5)
    return neve.moe(
        x, block.experts.gate_up_proj, block.experts.down_proj, weights, ids, shared=block.shared_experts(x)
    )


def qwen2(block, x, logits):
    shared = {"shared": block.shared_expert(x), "shared_gate": block.shared_expert_gate(x)}
    return neve.moe(x, block.experts.gate_up_proj, block.experts.down_proj, *neve.moe_route(logits, 4), **shared)


def qwen2_with_one_more_expert(block, x, logits):
    shared, experts = block.shared_expert, block.experts
    up = torch.cat([experts.gate_up_proj, torch.cat([shared.gate_proj.weight, shared.up_proj.weight])[None]])
    down = torch.cat([experts.down_proj, shared.down_proj.weight[None]])
    return neve.moe(x, up, down, *neve.moe_route(logits, 4, shared=1, shared_gate=block.shared_expert_gate(x)))


def nemotron(block, x, logits):
    choices = neve.moe_route(logits, 4, score="sigmoid", bias=block.gate.e_score_correction_bias)
    experts, shared = block.experts, block.shared_experts(x)
    return neve.moe(x, experts.up_proj, experts.down_proj, *choices, gated=False, activation="relu2", shared=shared)


def gpt_oss(block, x, logits):
    experts = block.experts
    up, down = (weight.mT.contiguous() for weight in (experts.gate_up_proj, experts.down_proj))
    return neve.moe(
        x, up, down, *neve.moe_route(logits, 4), activation="gpt_oss", interleaved=True, limit=7.0,
        up_bias=experts.gate_up_proj_bias, down_bias=experts.down_proj_bias,
    )  # fmt: skip


QWEN2 = {"num_experts": 16, "norm_topk_prob": True, "moe_intermediate_size": 72, "shared_expert_intermediate_size": 72}
MODELS = {
    "qwen2_moe": (qwen2, QWEN2),
    "qwen2_moe, shared among the routed": (qwen2_with_one_more_expert, QWEN2),
    "nemotron_h": (
        nemotron,
        {
            "n_routed_experts": 16,
            "moe_intermediate_size": 72,
            "moe_shared_expert_intermediate_size": 72,
            "layers_block_type": ["moe"],
        },
    ),
    "qwen3_moe": (qwen3, {"num_experts": 16, "norm_topk_prob": True, "moe_intermediate_size": 72}),
    "mixtral": (qwen3, {"num_local_experts": 16}),
    "deepseek_v3": (
        deepseek_v3,
        {
            "n_routed_experts": 16,
            "n_group": 4,
            "topk_group": 2,
            "first_k_dense_replace": 0,
            "moe_intermediate_size": 72,
        },
    ),
    "gpt_oss": (gpt_oss, {"num_local_experts": 16}),
}


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_models_block(device, name):
    ours, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(
        name.partition(",")[0], **settings, hidden_size=128, intermediate_size=72, num_experts_per_tok=4,
        num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2, vocab_size=8, pad_token_id=0, bos_token_id=1,
        eos_token_id=2, experts_implementation="eager",
    )  # fmt: skip
    layer = transformers.AutoModel.from_config(config).layers[0]
    block = layer.mixer if name == "nemotron_h" else layer.mlp
    for tensor in block.state_dict().values():
        tensor.copy_((torch.randn(tensor.shape) * 0.3).bfloat16())
    router, x = getattr(block, "gate", None) or block.router, torch.randn(200, 128).bfloat16()

    def theirs(own, dtype):
        result = copy.deepcopy(own).to(device, dtype)(x[None].to(device, dtype))
        return (result[0] if isinstance(result, tuple) else result)[0]

    exact, half = theirs(block, torch.float32), copy.deepcopy(block).to(device, torch.bfloat16)
    weight, bias = router.weight.to(device), getattr(router, "bias", None)
    bias = None if bias is None else bias.to(device)
    if device == "cpu":
        logits = neve.linear(x.float(), weight, bias=bias)
        torch.testing.assert_close(ours(block, x.float(), logits), exact, rtol=1e-4, atol=1e-3)

    # Their router rounds its logits to 16 bits, and where that changes the choice it sets no bound.
    plain = theirs(block, torch.bfloat16)
    alike = (plain - exact).norm(dim=1) < 0.03 * exact.norm(dim=1)
    logits = neve.linear(x.to(device), weight.bfloat16(), bias=bias, out_dtype=torch.float32)
    assert alike.sum() > 150
    assert_within_bound(ours(half, x.to(device), logits), exact.double(), plain.where(alike[:, None], exact.bfloat16()))


@pytest.mark.parametrize("by_table", [False, True])
@torch.no_grad()
def test_deepseek_v4s_routers(device, by_table):
    modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = transformers.AutoConfig.for_model("deepseek_v4", hidden_size=16, vocab_size=50)
    router = (modeling.DeepseekV4HashRouter if by_table else modeling.DeepseekV4TopKRouter)(config)
    router.weight.normal_()
    if by_table:
        tokens = torch.randint(50, [40])
        options = {"chosen": router.tid2eid.random_(256)[tokens].to(device)}
        logits, weights, ids = router(torch.randn(40, 16), tokens)
    else:
        options = {"bias": router.e_score_correction_bias.normal_().to(device)}
        logits, weights, ids = router(torch.randn(40, 16))
    our_weights, our_ids = neve.moe_route(logits.to(device), 6, score="sqrt_softplus", scale=1.5, **options)
    ours = torch.zeros(40, 256).scatter_add(1, our_ids.cpu().long(), our_weights.cpu())
    torch.testing.assert_close(ours, torch.zeros(40, 256).scatter_add(1, ids, weights), rtol=1e-5, atol=0)
