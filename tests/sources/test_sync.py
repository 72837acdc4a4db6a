"""After any change to the source tables, the counts converge to those of a rebuild."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from monitor.counts import Counts
from monitor.demo.stream import Stream
from monitor.errors import DataError, SourceError
from monitor.sources import sync
from monitor.sources.cursor import SyncResult
from monitor.sources.sql import reader
from monitor.state.serialization import CURSOR_FORMAT
from monitor.time_utils import Period, floor_to_hour
from tests.sources.streams import make_joined_model
from tests.support.parameters import limit_quick_cases
from tests.support.rows import make_model
from tests.support.stores import Store, assert_same_counts, extract_outcomes

STREAM = Stream(days=50, rows_per_day=40, prior=0.1, flagged_lag_hours=3, unflagged_lag_hours=60)


class SyncHarness:
    """Synchronizes one model, and keeps only what the state store would: the changes, and the cursor as JSON."""

    def __init__(self, store, model, day):
        self.database, self.model, self.synced = store.open_database(), model, None
        self.now, self.reference = STREAM.start + timedelta(days=day), None
        self.run_tick()

    @property
    def counts(self):
        return self.synced.counts

    def store_result(self, synced):
        counts = synced.counts if synced.is_rebuilt else self.counts
        for change in synced.changes:
            counts = counts.apply_change(change)
        restored = Counts(synced.counts.layout, counts.days, synced.counts.unassigned_row_counts)
        self.synced = SyncResult(restored, CURSOR_FORMAT.load(CURSOR_FORMAT.dump(synced.cursor)))
        return synced

    def run_tick(self, **elapsed):
        self.now += timedelta(**elapsed)
        return self.store_result(sync.refresh_counts(self.database, self.model, self.synced, self.now, self.reference))

    def run_audit_round(self):
        self.run_tick(minutes=2)
        started_at, clock = self.now, self.now
        while sync.get_audit_age_seconds(self.synced, clock) > (clock - started_at).total_seconds():
            self.store_result(sync.audit_counts(self.database, self.model, self.synced, clock, 1))
            clock += timedelta(minutes=1)

    def assert_converged(self):
        assert_same_counts(
            self.counts, sync.refresh_counts(self.database, self.model, None, self.now, self.reference).counts
        )


def get_timestamp(day):
    return int(STREAM.start.timestamp() + day * 86400)


def apply_random_change(store, rng, now, joined):
    outcomes, key = ("outcomes", "prediction_id") if joined else ("predictions", "id")
    sample_filter = f"% {rng.integers(20, 60)} = {rng.integers(20)}"
    outcome_time = int(now - rng.choice([0, 1, 3600, 9 * 86400]))
    recent_filter = f"> {int(STREAM.rows_per_day * 25)}"  # a loss of 2% of the old rows would count as a purge
    statements = [
        f"UPDATE {outcomes} SET label = 1 - label WHERE {key} {sample_filter}",
        f"UPDATE {outcomes} SET label = 1 - label, labelled_at = {outcome_time} "
        f"WHERE {key} {sample_filter} AND {key} {recent_filter}",
        f"UPDATE predictions SET score = 1 - score WHERE id {sample_filter}",
        f"UPDATE predictions SET region = 'new {outcome_time}' WHERE id {sample_filter}",
        f"UPDATE predictions SET scored_at = scored_at - 5000 WHERE id {sample_filter} AND id {recent_filter}",
        f"DELETE FROM predictions WHERE id {sample_filter} AND id {recent_filter}",
        f"DELETE FROM {outcomes} WHERE {key} {sample_filter} AND {key} {recent_filter}",
    ]
    if joined:
        statements += [
            f"INSERT INTO outcomes SELECT id, id % 2, {outcome_time} FROM predictions WHERE id {sample_filter}"
        ] * 3
    store.execute(rng.choice(statements))


@pytest.mark.parametrize("seed", limit_quick_cases(range(6), 2))
@pytest.mark.parametrize("engine", ["sqlite", pytest.param("postgres", marks=pytest.mark.service)])
def test_random_changes_converge_to_a_rebuild(request, monkeypatch, engine, seed):
    store = request.getfixturevalue(engine)
    store = store if engine == "sqlite" else Store(store.create_database())
    rng, joined = np.random.default_rng(seed), seed % 3 > 0
    if seed % 2:  # as on a large store
        monkeypatch.setattr(sync, "_SMALL_STORE_ROWS", 0)
        monkeypatch.setattr(sync, "_AUDIT_STEP_ROWS", 300)
    store.load_stream(replace(STREAM, seed=seed).generate_rows(), joined=joined, indexed=seed != 4)
    harness = SyncHarness(store, (make_joined_model if joined else make_model)(slices=["region"]), day=35)
    for _ in range(3):
        for _ in range(5):
            apply_random_change(store, rng, harness.now.timestamp(), joined)
            harness.run_tick(minutes=float(rng.choice([1, 50, 600, 3000, -200])))
            assert all((table["row_count"] > 0).all() for day in harness.counts.days.values() for table in day.tables)
        harness.run_audit_round()
        harness.assert_converged()


def test_late_labels_and_appended_corrections_need_no_audit(sqlite):
    rows = STREAM.generate_rows()
    sqlite.load_stream(rows)
    harness = SyncHarness(sqlite, make_joined_model(slices=["region"]), day=30)
    sqlite.insert_rows("outcomes", extract_outcomes(rows)[:50].assign(label=1, labelled_at=get_timestamp(30.1)))
    for _ in range(4):
        assert not harness.run_tick(hours=2).is_rebuilt
    harness.assert_converged()


def test_parallel_backfill_matches_a_sequential_one(sqlite, monkeypatch):
    sqlite.load_stream(STREAM.generate_rows())
    harness = SyncHarness(sqlite, make_joined_model(slices=["region"]), day=50)
    monkeypatch.setattr(reader, "_SQLITE_STATEMENT_ROWS", 300)
    harness.assert_converged()


def test_model_can_start_with_empty_tables(sqlite):
    rows = STREAM.generate_rows()
    sqlite.load_stream(rows[:0])
    harness = SyncHarness(sqlite, make_joined_model(), day=40)
    for table, table_rows in [
        ("predictions", rows.drop(columns=["label", "labelled_at"])),
        ("outcomes", extract_outcomes(rows)),
    ]:
        sqlite.insert_rows(table, table_rows)
        harness.run_tick(minutes=1)
        harness.assert_converged()
    assert not harness.run_tick(minutes=1).is_rebuilt


def test_new_label_variant_is_accepted_and_new_class_is_rejected(sqlite):
    rows = STREAM.generate_rows()
    sqlite.load_stream(rows.assign(label=rows.label.map({0: "ok", 1: "fraud"})))
    harness = SyncHarness(sqlite, make_joined_model(outcomes={"positive": "fraud"}), day=30)
    sqlite.execute(f"INSERT INTO outcomes VALUES (5, 'FRAUD ', {get_timestamp(30) + 1})")
    harness.run_tick(minutes=1)
    harness.assert_converged()
    sqlite.execute(f"INSERT INTO outcomes VALUES (6, 'pending', {get_timestamp(30) + 61})")
    with pytest.raises(DataError, match="pending"):
        harness.run_tick(minutes=1)


@pytest.mark.parametrize(
    "purge",
    [
        "predictions WHERE scored_at",
        "outcomes WHERE labelled_at",
        "outcomes WHERE (SELECT scored_at FROM predictions WHERE id = prediction_id)",
    ],
)
def test_purged_hours_are_retained_through_a_rebuild(sqlite, purge):
    sqlite.load_stream(STREAM.generate_rows())
    harness = SyncHarness(sqlite, make_joined_model(slices=["region"]), day=100)
    before = harness.counts
    sqlite.execute(f"DELETE FROM {purge} < {get_timestamp(10.51)}")
    harness.run_audit_round()
    assert_same_counts(harness.counts, before)
    harness.model = make_joined_model(slices=["region"], ties="positive")
    assert harness.run_tick(minutes=1).is_rebuilt
    assert_same_counts(harness.counts, before)


@pytest.mark.parametrize("table", ["predictions", "outcomes"])
def test_emptied_table_raises_source_error(sqlite, table):
    sqlite.load_stream(STREAM.generate_rows())
    harness = SyncHarness(sqlite, make_joined_model(), day=40)
    sqlite.execute(f"DELETE FROM {table}")
    with pytest.raises(SourceError, match=f"{table} table is empty"):
        harness.run_tick(minutes=1)


def test_only_the_history_and_the_reference_are_stored(sqlite):
    sqlite.load_stream(STREAM.generate_rows())
    harness = SyncHarness(sqlite, make_joined_model(history="10d", windows=["7d"]), day=30)
    first = floor_to_hour(STREAM.start) // 24
    harness.reference = Period(24 * (first + 2), 24 * (first + 5))
    harness.run_tick(days=5.5)
    harness.run_tick(minutes=1)
    assert [day - first for day in sorted(harness.counts.days) if day < first + 35] == [2, 3, 4, *range(25, 35)]


def test_history_is_extended_to_thirty_positives(sqlite):
    rows = replace(STREAM, days=400, rows_per_day=5, prior=0.02).generate_rows()
    sqlite.load_stream(rows)
    counts = SyncHarness(sqlite, make_joined_model(), day=400).counts
    labels = counts.get_labels(counts.span)
    assert (
        rows.label[rows.scored_at >= get_timestamp(220)].sum() < 30 <= labels["row_count"][labels["label"] == 1].sum()
    )


def test_audits_are_limited_by_audit_share(sqlite):
    sqlite.load_stream(STREAM.generate_rows())
    harness = SyncHarness(sqlite, make_joined_model(), day=40)
    arguments = harness.model, harness.synced
    assert sync.audit_counts(harness.database, *arguments, harness.now + timedelta(seconds=30), 1) is None
    assert (
        sync.audit_counts(sqlite.open_database(audit_share=0), *arguments, harness.now + timedelta(days=1), 1) is None
    )
    later = harness.now + timedelta(minutes=1)
    audited = sync.audit_counts(harness.database, *arguments, later, 10**6)
    assert sync.audit_counts(harness.database, harness.model, audited, later + timedelta(hours=1), 10**6) is None


@pytest.mark.parametrize("engine", ["sqlite", pytest.param("postgres", marks=pytest.mark.service)])
def test_missing_and_new_indexes_are_detected(request, engine):
    store = request.getfixturevalue(engine)
    store = store if engine == "sqlite" else Store(store.create_database())
    store.load_stream(STREAM.generate_rows(), indexed=False)
    harness = SyncHarness(store, make_joined_model(), day=30)
    harness.run_tick(hours=5)
    harness.assert_converged()
    assert harness.synced.cursor.schema.unindexed_columns == ("predictions.time", "predictions.id", "outcomes.id")
    store.execute("CREATE INDEX a ON predictions (id)", "CREATE INDEX b ON outcomes (prediction_id)")
    harness.run_audit_round()
    assert harness.synced.cursor.schema.unindexed_columns == ("predictions.time",)


def test_class_can_be_renamed(sqlite):
    rows = STREAM.generate_rows()
    sqlite.load_stream(rows.assign(label=rows.label.map({0: "ok", 1: "fraud"})))
    harness = SyncHarness(sqlite, make_joined_model(outcomes={"positive": "fraud"}), day=30)
    sqlite.execute("UPDATE outcomes SET label = 'legit' WHERE label = 'ok'")
    harness.run_audit_round()
    harness.assert_converged()


def test_changed_time_unit_causes_a_rebuild(sqlite):
    rows = STREAM.generate_rows()
    sqlite.load_stream(rows)
    harness = SyncHarness(sqlite, make_joined_model(), day=20)
    sqlite.load_stream(rows.assign(scored_at=rows.scored_at * 1000, labelled_at=rows.labelled_at * 1000))
    harness.run_tick(minutes=2)
    harness.store_result(sync.audit_counts(harness.database, harness.model, harness.synced, harness.now, 1))
    assert harness.run_tick(minutes=1).is_rebuilt
    assert harness.counts.row_count >= 20 * STREAM.rows_per_day - 100
    harness.assert_converged()


def test_cursor_of_release_0_1_needs_no_rebuild(sqlite):
    """Release 0.1 wrote this text; do not edit it."""
    stored = """{"origin": "4af1a3b07a80d6a2", "rules": "d2aeb79dafaf04aa", "shape": {"columns": {"predictions.time":
    "scored_at", "predictions.score": "score", "predictions.id": "id", "slices.region": "region", "outcomes.label":
    "label", "outcomes.time": "labelled_at", "outcomes.id": "prediction_id"}, "times": {"predictions.time": {"kind":
    "epoch", "per_second": 1, "separator": null}, "outcomes.time": {"kind": "epoch", "per_second": 1, "separator":
    null}}, "text_columns": [], "single_precision": false, "labels": [[0, 3], [1, 4]], "decisions": [], "unindexed": [],
    "several_outcomes": false}, "is_settled": true, "start": 487296, "reference": null, "watermark": 1769817600.0,
    "audited_at": 1769817600.0, "audit_due": 1769817660.0, "round_began": 1769817600.0, "round_position": null,
    "round_steps": 0}"""
    sqlite.load_stream(STREAM.generate_rows())
    harness = SyncHarness(sqlite, make_joined_model(slices=["region"], threshold=0.4), day=30)
    harness.synced = SyncResult(harness.counts, CURSOR_FORMAT.load(stored))
    assert not harness.run_tick(hours=3).is_rebuilt
    harness.assert_converged()
