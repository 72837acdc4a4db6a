"""The mapping from scores to histogram bins. Curves and thresholds depend on it; confusion counts do not."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monitor.stats.intervals import Floats

# Policy: part of the stored format. The int16 bin of a row without a usable score, the bins of probabilities of
# exactly 0 and 1, and the number of bins in one unit of the arcsinh transform.
NO_BIN = -32768
MIN_BIN, MAX_BIN = -32000, 32000
BINS_PER_SCALE = 128
# Policy: the resolution of a new grid. docs/benchmarks.md gives the resulting binning error.
MAX_LOG_ODDS_STEP, _BINS_PER_STANDARD_DEVIATION = 0.1, 32
# Derived: the interquartile range of a normal distribution, in standard deviations.
_NORMAL_IQR = 1.35
# Policy: `centre` is rounded to a multiple of this many steps.
_CENTRE_ROUNDING_STEPS = 16
# Policy: scores with few distinct values, each repeated this often on average, get a step this many times smaller.
_MAX_DISCRETE_SCORES, _MIN_DISCRETE_REPEATS, _DISCRETE_STEP_DIVISOR = 256, 4, 16

ScoreType = Literal["probability", "percent", "margin"]


@dataclass(frozen=True)
class Grid:
    """Bins of width `step` around `centre`, on the link scale: log-odds, or a margin's own unit.

    bin = floor(BINS_PER_SCALE * arcsinh((link - centre) / scale)). Bins widen far from the centre, so outliers need
    neither clipping nor many bins.
    """

    score_type: ScoreType
    centre: float = 0.0
    step: float = MAX_LOG_ODDS_STEP

    @classmethod
    def from_scores(cls, score_type: ScoreType, scores: ArrayLike) -> "Grid":
        """Fit a grid to the median and interquartile range of the distinct `scores`, shape (n_rows,).

        `centre` and `step` are rounded, so that similar samples give equal grids. With fewer than two finite link
        values, the result is the default grid.
        """
        distinct_scores = np.unique(scores)
        links = cls(score_type).apply_link(distinct_scores)
        links = links[np.isfinite(links)]
        if len(links) < 2:
            return cls(score_type)
        lower_quartile, median, upper_quartile = np.percentile(links, [25, 50, 75])
        centre, step = 0.0, (upper_quartile - lower_quartile) / _NORMAL_IQR / _BINS_PER_STANDARD_DEVIATION
        if not step > 0 or (score_type != "margin" and step > MAX_LOG_ODDS_STEP / 2):
            step = MAX_LOG_ODDS_STEP
        else:
            step = 2.0 ** np.round(np.log2(step))
            centre = np.round(median / step / _CENTRE_ROUNDING_STEPS) * _CENTRE_ROUNDING_STEPS * step
        # A smaller step separates discrete scores, such as a tree's leaves. Empty bins are not stored.
        is_discrete = len(distinct_scores) <= min(_MAX_DISCRETE_SCORES, np.size(scores) / _MIN_DISCRETE_REPEATS)
        return cls(score_type, float(centre), float(step / _DISCRETE_STEP_DIVISOR if is_discrete else step))

    @property
    def max_score(self) -> float | None:
        """The score that means a probability of 1; None for a margin."""
        return {"probability": 1.0, "percent": 100.0, "margin": None}[self.score_type]

    @property
    def scale(self) -> float:
        """The distance from `centre`, on the link scale, within which bins have nearly equal widths."""
        return self.step * BINS_PER_SCALE

    def apply_link(self, scores: ArrayLike) -> Floats:
        """Return the log-odds of `scores`, elementwise: infinite at 0 and `max_score`. A margin is unchanged."""
        values = np.asarray(scores, dtype=np.float64)
        if self.max_score is None:
            return values
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.asarray(np.log(values / (self.max_score - values)))

    def invert_link(self, links: ArrayLike) -> Floats:
        """Return the scores whose `apply_link` is `links`, elementwise."""
        values = np.asarray(links, dtype=np.float64)
        return values if self.max_score is None else np.asarray(self.max_score * np.exp(-np.logaddexp(0, -values)))

    def assign_bins(self, scores: ArrayLike) -> NDArray[np.int16]:
        """Return the bin of each of `scores`, which must be valid for `score_type`, in `[MIN_BIN, MAX_BIN]`."""
        positions = BINS_PER_SCALE * np.arcsinh((self.apply_link(scores) - self.centre) / self.scale)
        # The SQL adds the same offset before it truncates, so both round identically.
        bins = np.floor(positions - NO_BIN) + NO_BIN
        return np.asarray(np.clip(bins, MIN_BIN, MAX_BIN), dtype=np.int16)
