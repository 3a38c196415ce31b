"""The parts of `bayesian_transformer.calibration`."""
