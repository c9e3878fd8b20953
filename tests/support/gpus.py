"""GPUs to plan for, which need not be here."""

from neve.build.arch import parse_target
from neve.runtime.gpu import gpu_for

H100 = gpu_for(parse_target("sm_90a"), 132)
A100 = gpu_for(parse_target("sm_80"), 108)
B200 = gpu_for(parse_target("sm_100"), 148)
T4 = gpu_for(parse_target("sm_75"), 40)
