"""`flash_attn.layers`"""
