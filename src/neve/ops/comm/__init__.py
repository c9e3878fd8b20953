"""Collectives among the GPUs of one host."""
