"""`fla.ops`"""

from neve.compat.fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from neve.compat.fla.ops.kda import chunk_kda, fused_recurrent_kda
