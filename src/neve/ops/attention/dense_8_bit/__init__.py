"""Dense attention with both products in 8 bits."""
