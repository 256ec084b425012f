"""Measurements, each run by `python -m benchmarks NAME`. docs/performance.md has their figures.

They use the tests' servers, HTTP client and scenarios. No test imports a benchmark.
"""
