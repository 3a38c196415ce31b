"""The parts of `benchmarks/conversion.py`."""
