"""`mamba_ssm.ops.triton`"""

from neve.compat.mamba_ssm.ops.triton import selective_state_update, ssd_combined
