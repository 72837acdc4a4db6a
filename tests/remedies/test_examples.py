import numpy as np
import pandas as pd
import pytest

from monitor.errors import DataError
from monitor.remedies.training import encode_features
from tests.support.training_examples import START, read_stored_examples, simulate_example_rows


def get_summaries(examples):
    return [split.summary for split in examples.splits.values()]


def test_splits_are_in_time_order_regardless_of_storage_order(store):
    rows = simulate_example_rows(1500)
    examples = read_stored_examples(store, rows.sample(frac=1, random_state=0))
    assert [(summary.row_count, summary.days) for summary in get_summaries(examples)] == [
        (900, 30),
        (300, 10),
        (300, 10),
    ]
    splits = examples.splits.values()
    np.testing.assert_allclose(pd.concat(split.features for split in splits), rows[["x0", "x1"]])
    np.testing.assert_array_equal(np.concatenate([split.labels for split in splits]), rows["label"])
    assert all((split.weights == 1).all() for split in splits)


def test_sample_keeps_rare_positives_and_is_weighted_to_the_source(store):
    rows = simulate_example_rows(6000, prior=0.015).assign(t=np.arange(6000) % 4)
    examples = read_stored_examples(store, rows, max_rows=1500)
    assert sum(summary.sampled_count for summary in get_summaries(examples)) == pytest.approx(1500, rel=0.05)
    assert sum(split.labels.sum() for split in examples.splits.values()) == rows["label"].sum()
    for split in examples.splits.values():
        assert split.weights.sum() / split.summary.days == pytest.approx(120, rel=0.03)
        assert split.weights[split.labels].sum() == pytest.approx(split.summary.positive_count)
    assert examples.splits["train"].features["t"].value_counts(normalize=True).min() > 0.22


@pytest.mark.parametrize("form", ["milliseconds", "text", "local text", "timestamp"])
def test_time_formats_and_text_labels_are_parsed(store, form):
    rows = simulate_example_rows(1000, prior=0.1, days=125)
    times = pd.to_datetime(rows["seen_at"], unit="s", utc=True)
    zone = "Europe/Berlin" if form == "local text" else "UTC"
    text = times.dt.tz_convert(zone).dt.strftime("%Y-%m-%d %H:%M:%S")
    stored = rows.assign(
        seen_at=rows["seen_at"] * 1000 if form == "milliseconds" else text,
        label=rows["label"].map({1: "Fraud ", 0: "ok"}),
    )
    types = {"seen_at": "TIMESTAMP"} if form == "timestamp" else None
    summaries = get_summaries(
        read_stored_examples(store, stored, types, {"timezone": zone}, outcomes={"positive": "fraud"})
    )
    assert (summaries[0].first_time, summaries[2].last_time) == (times.iloc[0], times.iloc[-1])
    assert sum(summary.positive_count for summary in summaries) == rows["label"].sum()


def test_rows_with_equal_times_share_a_split(sqlite):
    rows = simulate_example_rows(days=5)
    rows["seen_at"] = pd.to_datetime(rows["seen_at"], unit="s").dt.strftime("%Y-%m-%d")
    assert [(summary.row_count, summary.days) for summary in get_summaries(read_stored_examples(sqlite, rows))] == [
        (1800, 3),
        (600, 1),
        (600, 1),
    ]


def test_outlying_times_do_not_change_rows_per_day(sqlite):
    rows = simulate_example_rows().astype({"seen_at": float})
    rows.loc[[5, 6, 7], "seen_at"] = [0, np.nan, START + 9e8]
    examples = read_stored_examples(sqlite, rows)
    assert examples.rows_without_time == 2
    assert [summary.row_count / summary.days for summary in get_summaries(examples)] == pytest.approx(
        [60] * 3, rel=0.01
    )


def test_unlabelled_rows_count_in_the_volume_or_as_negatives(sqlite):
    rows = simulate_example_rows(prior=0.1)
    test = read_stored_examples(sqlite, rows.assign(label=rows["label"].where(rows.index % 2 == 1))).splits["test"]
    assert (len(test.labels), test.weights.sum()) == pytest.approx((300, 600), rel=0.01)
    reported = rows.assign(label=rows["label"].where(rows["label"] == 1))
    test = read_stored_examples(sqlite, reported, outcomes={"missing": "negative"}).splits["test"]
    np.testing.assert_array_equal(test.labels, rows["label"][2400:])


def test_feature_kinds_with_missing_invalid_and_constant_values(sqlite):
    rows = simulate_example_rows()
    index = rows.index.to_series()
    rows = rows.assign(
        x1=rows["x1"].where(index % 7 > 0),
        text=rows["x0"].astype(str).where(index % 5 > 0, "n/a").where(index % 11 > 0, "-inf"),
        huge=rows["x1"].where(index % 9 > 0, 1e308),
        channel=("c" + (index % 3).astype(str)).where(index % 10 > 0).where(index < 2900, "new"),
        shop="s" + (index % 100).astype(str),
        reference="r" + index.astype(str),
        constant=7,
        late=rows["x0"].where(index > 2000),
    )
    points, kinds = encode_features(read_stored_examples(sqlite, rows).splits)
    assert kinds == (
        dict.fromkeys(["x0", "x1", "text", "huge"], "numeric")
        | dict.fromkeys(["channel", "shop"], "categorical")
        | dict.fromkeys(["reference", "constant", "late"], "unused")
    )
    assert all(np.abs(matrix).max() < 10 and matrix.shape[1] == 12 for matrix in points.values())


@pytest.mark.parametrize("is_informative", [True, False])
def test_target_encoding_keeps_signal_without_label_leakage(sqlite, is_informative):
    rows, random = simulate_example_rows(features=1), np.random.default_rng(1)
    shop = random.integers(np.where(is_informative & rows["label"], 10, 200))
    splits = read_stored_examples(sqlite, rows.assign(x0=np.char.add("s", shop.astype(str)))).splits
    for name, matrix in encode_features(splits)[0].items():
        assert (np.corrcoef(matrix[:, 0], splits[name].labels)[0, 1] > 0.1) == is_informative


def test_constant_features_raise_data_error(sqlite):
    with pytest.raises(DataError, match="no usable column"):
        encode_features(read_stored_examples(sqlite, simulate_example_rows().assign(x0=1, x1="same")).splits)
