import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from monitor.counts.tables import aggregate_table, define_table_dtype, get_key_columns, get_sum_columns, group_by


@given(st.lists(st.sampled_from([1, 3, 1000, 2**31]), min_size=1, max_size=5), st.integers(0, 300), st.integers(0, 99))
def test_group_by_matches_pandas(key_ranges, row_count, seed):
    random = np.random.default_rng(seed)
    keys = {
        f"key_{index}": random.choice(random.integers(-key_range, key_range, 4, np.int32), row_count)
        for index, key_range in enumerate(key_ranges)
    }
    columns = keys | {name: random.normal(size=row_count) for name in ("rows", "low", "high")}
    expected = pd.DataFrame(columns).groupby(list(keys)).agg({"rows": "sum", "low": "min", "high": "max"})
    pd.testing.assert_frame_equal(pd.DataFrame(group_by(columns, list(keys))), expected.reset_index())


def test_key_columns_are_the_declared_ones_whatever_their_names():
    dtype = define_table_dtype(keys={"hour": "i4", "weight": "i1"}, values={"amount": "f4", "row_count": "i4"})
    table = np.array([(2, 1, 0.5, 1), (1, 1, 4, 2), (2, 1, 1.5, 3), (2, 0, 8, 1)], dtype)
    assert (get_key_columns(table), get_sum_columns(table)) == (["hour", "weight"], ["amount", "row_count"])
    assert aggregate_table(table).tolist() == [(1, 1, 4, 2), (2, 0, 8, 1), (2, 1, 2, 4)]
    assert aggregate_table(table, over=["hour"]).tolist() == [(0, 0, 8, 1), (0, 1, 6, 6)]
