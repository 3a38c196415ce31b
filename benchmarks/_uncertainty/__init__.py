"""The parts of uncertainty_tasks.py."""
