"""Compares retraining methods for class imbalance with moving the threshold. Needs the `remedies` extra."""
