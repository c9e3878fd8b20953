"""The kernel for very few short requests, which is bound by latency."""
