"""`linear`: one GEMM, or a batch of equal ones."""
