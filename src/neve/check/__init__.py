"""`neve check`: every operator on this GPU, against its reference on the CPU."""
