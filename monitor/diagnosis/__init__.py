"""The cause of a drop in recall and the recommended action, as the text of a RecallCollapse alert.

Constants marked as calibrated were chosen by hand on simulated faults. No script reproduces them;
`python -m tests.benchmarks.causes` measures the resulting accuracy.
"""
