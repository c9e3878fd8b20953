"""The gradients of dense and ragged attention."""
