"""`sgl_kernel.flash_attn`, which SGLang 1.0 has as `sgl_fa3`."""

from neve.compat.sgl_fa3 import flash_attn_varlen_func as flash_attn_varlen_func
from neve.compat.sgl_fa3 import flash_attn_with_kvcache as flash_attn_with_kvcache
from neve.compat.sgl_fa3 import get_scheduler_metadata as get_scheduler_metadata
from neve.compat.sgl_fa3 import is_fa3_supported as is_fa3_supported
