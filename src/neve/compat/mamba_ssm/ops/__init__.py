"""`mamba_ssm.ops`"""

from neve.compat.mamba_ssm.ops import triton
