"""FlashAttention 3 under the name of its package."""

from neve.compat.flash_attn_3 import flash_attn_interface
