import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.detection.series import EventAccumulator, group_evaluation_hours_by_day
from monitor.labels.events import WINDOW_HOURS, Blocks, Events
from monitor.time_utils import Period


def sample_events(seed, *, size, kind_count, hour_count, mean_lag):
    random = np.random.default_rng(seed)
    kind, hour, weight = (
        random.integers(kind_count, size=size),
        random.integers(hour_count, size=size),
        random.random(size),
    )
    return Events(kind, hour, random.geometric(1 / mean_lag, size) - 1, weight, weight)


@settings(max_examples=15)
@given(seed=st.integers(0, 999), start_hour=st.integers(48, 150), interval_hours=st.sampled_from([1, 6]))
def test_block_sums_equal_brute_force_sums_of_the_arrived_events(seed, start_hour, interval_hours):
    events, evaluated = (
        sample_events(seed, size=300, kind_count=2, hour_count=170, mean_lag=20),
        Period(start_hour, 170),
    )
    accumulator = EventAccumulator([(events, 2)], Period(0, 170), evaluated)
    for hours in group_evaluation_hours_by_day(evaluated, interval_hours):
        for blocks, block_hours in ((Blocks(hours, 3), 24), (Blocks(hours), WINDOW_HOURS)):
            start_hours = blocks.start_hours[..., None]
            mask = (start_hours <= events.hour) & (events.hour < start_hours + np.reshape(block_hours, (-1, 1)))
            mask &= events.hour + events.lag <= hours[:, None, None]
            expected = [(mask * events.weight * (events.kind == kind)).sum(axis=2) for kind in range(2)]
            np.testing.assert_allclose(accumulator.sum_blocks(blocks)[0], expected)


def test_selected_kinds_and_day_start_sums_agree_with_the_block_sums():
    events, evaluated = sample_events(0, size=900, kind_count=5, hour_count=240, mean_lag=33), Period(96, 240)
    accumulator = EventAccumulator([(events, 5), (events, 5)], Period(0, 240), evaluated)
    kinds_by_set, arrival_days = [np.array([1, 4]), np.array([0])], (events.hour + events.lag) // 24
    weights_by_kind = (events.kind == np.arange(5)[:, None]) * events.weight
    for hours in group_evaluation_hours_by_day(evaluated, 6):
        blocks = Blocks(hours, 4)
        selected_sums, all_sums = accumulator.sum_selected_kinds(blocks, kinds_by_set), accumulator.sum_blocks(blocks)
        for actual, sums, kinds in zip(selected_sums, all_sums, kinds_by_set, strict=True):
            np.testing.assert_array_equal(actual, sums[kinds])
        earlier, arrived = accumulator.get_day_start_sums(blocks)[1]
        mask = (events.hour // 24 == blocks.current_day - np.arange(4)[:, None]) & (arrival_days < blocks.current_day)
        np.testing.assert_allclose(earlier, weights_by_kind @ mask.T)
        np.testing.assert_allclose(arrived, weights_by_kind @ (arrival_days == blocks.current_day))
