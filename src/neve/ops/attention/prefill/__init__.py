"""The kernel for prompts, and for every call that the decode kernel does not serve."""
