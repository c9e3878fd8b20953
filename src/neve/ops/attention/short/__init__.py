"""The kernel for many short sequences."""
