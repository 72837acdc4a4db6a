"""A simulated fraud stream for the demo, the tests and the benchmarks."""
