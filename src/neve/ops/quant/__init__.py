"""Quantised tensors, and the output stage of the row operators."""
