"""Large FP8 and FP4 products on Blackwell, which torch takes to its native tensor cores."""
