"""Operators that map rows to rows: norms, rotary embeddings and activations."""
