"""The paged KV cache: its checks, its scales, and the write into it."""
