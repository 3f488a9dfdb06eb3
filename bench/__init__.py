"""Benchmarks: `python -m bench --help`. A module that measures something lists its `rows()`."""
