"""Benchmarks: `python -m bench --help`. Each module here but the harness lists `rows()`."""
