"""Benchmarks: `make bench`, or `make bench BENCH="bus agent"`. See docs/performance.md."""
