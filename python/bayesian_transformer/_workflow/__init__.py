"""From a file to a trained, calibrated and served model. It needs the `workflow` extra."""
