"""Measurements that anyone can rerun: `python -m benchmarks.<name>`. See docs/results.md."""
