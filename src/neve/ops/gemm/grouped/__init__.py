"""The grouped GEMM, of which `grouped_linear`, `moe` and `lora_` are made."""
