"""Measures jaxgtd against what a user would write without it. Run `python -m benchmarks --help`."""
