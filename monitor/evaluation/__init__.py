"""Metrics as a pure function of counts, config and a time. The entry point is `evaluate.evaluate_model`."""
