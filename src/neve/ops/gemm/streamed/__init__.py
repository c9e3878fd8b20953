"""Products of a few tokens, with a layer's other work fused into them."""
