"""Keeps `make test` under its time limit without dropping a test."""

import pytest


def limit_quick_cases(cases, quick_count):
    """Return parameters of which `make test` runs the first `quick_count`, and `make test-extended` the others."""
    return [
        pytest.param(
            *(case if isinstance(case, tuple) else [case]), marks=[pytest.mark.extended] * (index >= quick_count)
        )
        for index, case in enumerate(cases)
    ]
