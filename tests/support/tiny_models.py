"""Shrinks any of transformers' default configurations until its model is quick to build."""

import copy

import torch
import transformers

_LAYERS, _MOST_PARAMETERS = 4, 20_000_000
_SIZES = {
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size embedding_dim word_embed_proj_dim "
    "intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim d_inner ffn_hidden_size "
    "intermediate_size_mlp mlp_dim dense_intermediate_size lru_width pooler_hidden_size projection_dim "
    "input_embedding_size output_embedding_size cross_attention_hidden_size out_hidden_size text_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank index_head_dim image_size",
    16: "head_dim d_kv d_head kv_channels global_head_dim v_head_dim qk_head_dim attention_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state ssm_state_size mamba_chunk_size "
    "chunk_size hidden_size_per_layer_input swa_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim sliding_window attention_chunk_size local_attention "
    "attention_window index_topk patch_size window_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads "
    "linear_num_key_heads linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads zero_expert_num "
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers depth",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    256: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size entity_vocab_size",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}


# What some defaults leave open, or give in terms of the sizes above.
_FILLED = {"head_dim": 16, "num_key_value_heads": 4, "num_experts_per_tok": 2, "n_routed_experts": 4, "vocab_size": 256}
_LAYER_COUNTS = "num_hidden_layers", "num_layers", "depth"


def _shrunk(settings, keeps_layers):
    layers = None if keeps_layers else settings.get("num_hidden_layers")
    for name, value in settings.items():
        if isinstance(value, dict):
            settings[name] = _shrunk(value, keeps_layers)
        elif value is None and name in _FILLED:
            settings[name] = _FILLED[name]
        elif type(value) is int and name in _SIZE_OF and value > 0 and not (keeps_layers and name in _LAYER_COUNTS):
            settings[name] = 4 if name == "num_key_value_heads" else min(value, _SIZE_OF[name])
        elif type(value) is int and name.endswith(("token_id", "token_index", "pad_index")) and value >= 256:
            settings[name] = 255
        elif isinstance(value, list) and len(value) == layers and layers > _LAYERS:
            settings[name] = value[: _LAYERS - 1] + value[-1:]
        elif name in ("initializer_range", "init_std") and isinstance(value, float):
            settings[name] = 0.15  # Large enough for attention to matter.
        elif name == "mrope_section":
            settings[name] = [2, 3, 3]
    if "qk_rope_head_dim" in settings and "qk_nope_head_dim" in settings and "head_dim" in settings:
        settings["head_dim"] = settings["qk_rope_head_dim"]
    if settings.get("mamba_n_heads") and "mamba_d_head" in settings:
        settings["mamba_d_head"] = 64 * settings.get("mamba_expand", 2) // settings["mamba_n_heads"]
    return settings


def tiny_config(model_type, keeps_layers=False, **settings):
    """Models whose settings name particular layers need all of them. `settings` are those of the text model."""
    default = transformers.AutoConfig.for_model(model_type)
    shrunk = _shrunk(default.to_dict(), keeps_layers)
    shrunk.get("text_config", shrunk).update(settings)
    return type(default).from_dict(shrunk)


def build(config, attention, auto=transformers.AutoModel):
    """The same weights whichever the attention. Eager's comes first, so it alone has its size checked."""
    if attention == "eager":
        with torch.device("meta"):
            size = auto.from_config(copy.deepcopy(config), attn_implementation=attention).num_parameters()
        if size > _MOST_PARAMETERS:
            raise ValueError(f"it has {size} parameters")
    torch.manual_seed(0)
    return auto.from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32).eval()
