"""Mixtures of experts, and LoRA."""
