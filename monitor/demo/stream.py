"""Simulates a classifier's predictions and labels with a binormal model.

Each row has a latent signal: N(0, 1) for a negative and N(separation, 1) for a positive. Its score is the exact
posterior probability given the signal, so the scores are calibrated except during an incident.
"""

from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pandas as pd

from monitor.time_utils import SECONDS_PER_DAY, SECONDS_PER_HOUR

REGIONS = ("north", "south", "east", "west", "online")
# Policy: the standard deviation of the logarithm of the label delay.
_LOG_LAG_DEVIATION = 0.7


@dataclass(frozen=True)
class Incident:
    """A change to the rows in `[first_day, last_day)`, in days since `Stream.start`."""

    first_day: float
    last_day: float = np.inf
    separation: float | None = None  # replaces `Stream.separation`; a lower value degrades the ranking
    shift: float = 0.0  # added to the log-odds of every score
    prior_factor: float = 1.0
    region: str | None = None  # None affects all regions


@dataclass(frozen=True)
class Stream:
    start: datetime = datetime(2026, 1, 1, tzinfo=UTC)
    days: float = 60
    rows_per_day: int = 2000
    prior: float = 0.01
    separation: float = 4.1  # recall is about 0.8 at a threshold of 0.5
    threshold: float = 0.5
    flagged_lag_hours: float = 0.0  # the median label delay
    unflagged_lag_hours: float = 0.0
    unflagged_label_rate: float = 1.0
    incidents: tuple[Incident, ...] = ()
    seed: int = 0

    def generate_rows(self) -> pd.DataFrame:
        """Return the rows in time order. Equal parameters give equal rows, which the golden outputs depend on.

        The columns are id, scored_at, score, flagged, region, label and labelled_at. Times are epoch seconds, and
        labelled_at is NaN for a row that is never labelled.
        """
        random = np.random.default_rng(self.seed)
        row_count = round(self.days * self.rows_per_day)
        day = np.sort(random.uniform(0, self.days, row_count))
        region = pd.Categorical.from_codes(random.integers(len(REGIONS), size=row_count), REGIONS)
        prior, separation, shift = (
            np.full(row_count, self.prior),
            np.full(row_count, self.separation),
            np.zeros(row_count),
        )
        for incident in self.incidents:
            is_affected = (incident.first_day <= day) & (day < incident.last_day)
            if incident.region:
                is_affected &= region == incident.region
            prior[is_affected] *= incident.prior_factor
            shift[is_affected] += incident.shift
            if incident.separation is not None:
                separation[is_affected] = incident.separation

        label = random.random(row_count) < prior
        signal = random.normal(size=row_count) + label * separation
        log_odds = self.separation * (signal - self.separation / 2) + np.log(self.prior / (1 - self.prior))
        score = 1 / (1 + np.exp(-log_odds - shift))
        flagged = score > self.threshold

        scored_at = np.floor(self.start.timestamp() + day * SECONDS_PER_DAY)
        lag = np.where(flagged, self.flagged_lag_hours, self.unflagged_lag_hours) * random.lognormal(
            0, _LOG_LAG_DEVIATION, row_count
        )
        is_labelled = flagged | (random.random(row_count) < self.unflagged_label_rate)
        return pd.DataFrame(
            {
                "id": np.arange(1, row_count + 1),
                "scored_at": scored_at.astype(np.int64),
                "score": score,
                "flagged": flagged.astype(np.int8),
                "region": region,
                "label": label.astype(np.int8),
                "labelled_at": np.where(is_labelled, scored_at + np.floor(lag * SECONDS_PER_HOUR), np.nan),
            }
        )
