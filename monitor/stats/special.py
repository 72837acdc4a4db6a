"""Elementwise equivalents of four functions in `scipy.special`, whose import would raise a report's memory by 20%."""

import numpy as np
from numpy.typing import ArrayLike

from monitor.stats.intervals import Floats

_MAX_EXPONENT = 709.0  # Derived: exp overflows float64 above this
_MIN_SERIES_ARGUMENT = 10  # Derived: from here, the truncation error of the series is under 1e-15
# Derived: B(2k) / 2k for the Bernoulli numbers B, from k = 7 down to 1.
_SERIES_COEFFICIENTS = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)


def expit(log_odds: ArrayLike) -> Floats:
    """Return the logistic function of `log_odds`, without overflow."""
    return np.asarray(1 / (1 + np.exp(np.minimum(np.negative(log_odds), _MAX_EXPONENT))))


@np.errstate(divide="ignore", invalid="ignore")
def xlogy(x: Floats, y: Floats) -> Floats:
    """Return `x * log(y)`, and 0 where `x` is 0."""
    return np.where(x == 0, 0, x * np.log(y))


@np.errstate(divide="ignore", invalid="ignore")
def kl_div(observed: Floats, expected: Floats) -> Floats:
    """Return half of the Poisson deviance; infinite where an argument is negative."""
    deviance = xlogy(observed, observed / expected) - observed + expected
    return np.where((observed < 0) | (expected < 0), np.inf, deviance)


def digamma(x: Floats) -> Floats:
    """Return the digamma function of positive `x`: its asymptotic series, after the recurrence for small values."""
    is_small = x < _MIN_SERIES_ARGUMENT
    shifted = x + _MIN_SERIES_ARGUMENT * is_small
    values: Floats = np.log(shifted) - 0.5 / shifted - np.polyval([*_SERIES_COEFFICIENTS, 0], 1 / shifted**2)
    values[is_small] -= (1 / (x[is_small, None] + np.arange(_MIN_SERIES_ARGUMENT))).sum(axis=1)
    return values
