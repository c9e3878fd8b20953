"""Benchmarks: one timing method, one table of cases, and the peers as adapters."""
