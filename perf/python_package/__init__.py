"""The benchmarks of the Python package, which bench_python.py runs."""
