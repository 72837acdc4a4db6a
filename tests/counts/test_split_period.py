from itertools import pairwise

import pytest

from monitor.counts.history import split_period
from monitor.time_utils import Period
from tests.support.simulation import Simulation


@pytest.mark.parametrize(("positives_per_day", "max_days"), [(1, 16), (1000, 1)])
def test_chunks_cover_the_period_and_are_shorter_at_a_higher_row_count(positives_per_day, max_days):
    simulation = Simulation(days=40, positives_per_day=positives_per_day)
    period = Period(simulation.start + 5, simulation.period.end - 7)
    chunks = list(split_period(simulation.generate_counts(), period))
    assert (chunks[0].start, chunks[-1].end) == (period.start, period.end)
    assert all(earlier.end == later.start and earlier.end % 24 == 0 for earlier, later in pairwise(chunks))
    assert max(len(chunk.day_range) for chunk in chunks) == max_days


@pytest.mark.parametrize("hour", [48, 50])
def test_an_empty_period_is_one_chunk(hour):
    assert list(split_period(Simulation(days=1).generate_counts(), Period(hour, hour))) == [Period(hour, hour)]
