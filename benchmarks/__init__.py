"""Time jsc beside its peers: ``python -m benchmarks``."""
