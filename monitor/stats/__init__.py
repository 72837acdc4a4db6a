"""Statistical estimators on NumPy arrays. No module in this package uses SQL, the clock or I/O."""
