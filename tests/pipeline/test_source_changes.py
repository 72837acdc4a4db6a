"""Purges, reloads, late rows and config edits, from the source's tables to the alerts."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from sqlalchemy import update

from monitor.alerts import lifecycle
from monitor.demo.stream import Incident
from monitor.pipeline import build_report, commit_model, run_rebaseline
from monitor.sources import sync
from monitor.state.schema import documents_table
from monitor.time_utils import Period, floor_to_hour
from tests.support.daemon import get_day_time
from tests.support.deployment import COLLAPSING_STREAM, HEALTHY_STREAM, Deployment, get_timestamp
from tests.support.parameters import limit_quick_cases

FLAGGED_IDS = "SELECT id FROM stream WHERE score > 0.5"
PREDICTIONS = {"id": "id", "time": "scored_at", "score": "score"}


def get_period(first_day, end_day):
    return Period(floor_to_hour(get_day_time(first_day)), floor_to_hour(get_day_time(end_day)))


def select_ids(first_day, end_day, condition="1"):
    times = f"scored_at >= {get_timestamp(first_day)} AND scored_at < {get_timestamp(end_day)}"
    return f"id IN (SELECT id FROM stream WHERE {times} AND {condition})"


def assert_history_is_intact(deployment, end_day):
    """The counts equal the simulated truth, including the rows that were deleted from the source."""
    period = get_period(0, end_day)
    assert deployment.count_confusion(period) == deployment.query_confusion(period, "stream")


def assert_counts_match_source(deployment, first_day=0):
    period = Period(floor_to_hour(get_day_time(first_day)), floor_to_hour(deployment.now) + 1)
    assert deployment.count_confusion(period) == deployment.query_confusion(period)


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("template")) as deployment:
        assert deployment.run_tick(60.3).status == "healthy"
    return deployment


@pytest.fixture
def deployment(tmp_path, template):
    with Deployment(tmp_path, template=template) as deployment:
        yield deployment


@pytest.fixture
def large_store(monkeypatch):
    """Audits run in several steps, and the check for late rows runs once an hour."""
    monkeypatch.setattr(sync, "_SMALL_STORE_ROWS", 0)
    monkeypatch.setattr(sync, "_AUDIT_STEP_ROWS", 900)
    monkeypatch.setattr(sync, "_MAX_ROWS_CHECKED_EVERY_TICK", 0)


PURGES = {
    "one row kept": [("fraud_scores", f"{select_ids(0, 30)} AND id <> 5")],
    "flagged rows kept": [("fraud_scores", select_ids(0, 30, "score <= 0.5"))],
    "retention of a week": [(table, select_ids(0, 53, "id % 50 > 0")) for table in ("fraud_labels", "fraud_scores")],
    "outcomes by their own age": [("fraud_labels", f"labelled_at < {get_timestamp(45)} AND label = 0")],
    "batches in random order": [("fraud_scores", select_ids(0, 46, f"id % 16 = {batch}")) for batch in range(5)],
    "batches from the newest": [("fraud_labels", select_ids(end - 3, end)) for end in range(30, 18, -3)],
    "a few rows at a time": [("fraud_scores", f"id < {end} AND id <> 1") for end in range(4, 30, 4)],
}


@pytest.mark.parametrize("purge", limit_quick_cases(PURGES, 3))
def test_a_purge_changes_no_count_and_raises_no_alert(deployment, purge):
    for table, condition in PURGES[purge]:
        deployment.execute_sql(f"DELETE FROM {table} WHERE {condition}")
        assert deployment.run_audit_round().status == "healthy"
    assert_history_is_intact(deployment, 58)
    deployment.restart()
    deployment.reload_config(ties="positive")
    assert deployment.run_tick().status == "healthy"
    assert_history_is_intact(deployment, 58)


@pytest.mark.usefixtures("large_store")
def test_a_purge_is_detected_by_an_audit_step_that_covers_part_of_it(deployment):
    deployment.execute_sql(f"DELETE FROM fraud_scores WHERE {select_ids(0, 48, 'score <= 0.5')}")
    assert deployment.run_audit_round().status == "healthy"
    assert_history_is_intact(deployment, 58)


def test_small_deletions_and_corrections_are_applied_also_after_a_purge(deployment):
    deployment.execute_sql(
        "DELETE FROM fraud_scores WHERE id % 150 = 0 AND id > 300",
        "DELETE FROM fraud_labels WHERE id BETWEEN 9000 AND 9060",
        "UPDATE fraud_labels SET label = 1 - label WHERE id % 40 = 3",
    )
    deployment.run_audit_round()
    assert_counts_match_source(deployment)
    deployment.execute_sql(f"DELETE FROM fraud_scores WHERE {select_ids(0, 20)} OR id % 150 = 7")
    assert deployment.run_audit_round().error is None
    assert_counts_match_source(deployment, first_day=33)


def test_outcomes_whose_time_was_updated_in_place_are_not_counted_twice(tmp_path):
    with Deployment(tmp_path, replace(HEALTHY_STREAM, days=45)) as deployment:
        deployment.execute_sql("UPDATE stream SET labelled_at = 9e9 WHERE label = 0 AND id % 10 > 0")
        deployment.run_tick(40.3)
        deployment.execute_sql(f"UPDATE fraud_labels SET labelled_at = {deployment.now.timestamp() + 5} WHERE label")
        deployment.run_tick()
        assert deployment.run_audit_round().error is None
        assert_counts_match_source(deployment)


RELOADS = {
    "oldest rows first": ("fraud_scores", select_ids(40, 99)),
    "no reviews yet": ("fraud_labels", f"id IN ({FLAGGED_IDS})"),
    "a random half": ("fraud_labels", "id % 2"),
    "the last day's true positives": ("fraud_labels", select_ids(59.6, 99, "label AND score > 0.5")),
}


@pytest.mark.parametrize("reload", limit_quick_cases(RELOADS, 2))
def test_a_reload_keeps_the_counts_and_warns_only_if_it_persists(deployment, reload):
    deployment.execute_sql("DELETE FROM {} WHERE {}".format(*RELOADS[reload]))
    assert "no longer in the source" in deployment.run_audit_round().error
    assert deployment.get_firing_names() == set()
    assert_history_is_intact(deployment, 59)
    (snapshot,) = build_report(deployment.config, clock=lambda: deployment.now)
    assert snapshot.status == "failing"

    deployment.restart()
    deployment.run_tick(60.4), deployment.run_tick(60.5)
    assert deployment.get_firing_names() == {"SourceFailing"}
    deployment.copy_rows(*(f"{time} < {deployment.now.timestamp()}" for time in ("scored_at", "labelled_at")))
    assert deployment.run_tick().status == "healthy"
    assert_counts_match_source(deployment)
    assert deployment.get_pages() == []


def test_a_reload_that_stays_incomplete_for_days_never_pages(deployment):
    has_outcome = "NOT (label AND score > 0.5)"
    deployment.execute_sql(f"UPDATE stream SET labelled_at = 9e9 WHERE NOT ({has_outcome})")
    deployment.execute_sql("DELETE FROM fraud_labels WHERE id IN (SELECT id FROM stream WHERE labelled_at = 9e9)")
    deployment.run_audit_round()
    for day_number in (61, 62, 64):
        deployment.run_tick(day_number)
    assert (deployment.get_firing_names(), deployment.get_pages()) == ({"SourceFailing"}, [])


def test_after_a_permanent_mass_loss_a_collapse_pages_and_the_warning_resolves(tmp_path):
    with Deployment(tmp_path, COLLAPSING_STREAM) as deployment:
        deployment.run_tick(32.5)
        deployment.execute_sql(f"DELETE FROM fraud_scores WHERE {select_ids(29, 99)}")
        deployment.run_audit_round()
        deployment.run_tick(33), deployment.run_tick(37)
        assert {"RecallCollapse", "SourceFailing"} <= deployment.get_firing_names()
        assert deployment.run_tick(39.7).error is None
        deployment.run_audit_round()
        assert "SourceFailing" not in deployment.get_firing_names()
        assert_history_is_intact(deployment, 31)


WITHDRAWALS = {
    "scores corrected": (
        "RecallCollapse",
        f"UPDATE fraud_scores SET score = score / 3 WHERE {select_ids(57, 99, 'label')}",
        "UPDATE fraud_scores SET score = (SELECT score FROM stream WHERE id = fraud_scores.id) WHERE id > 9000",
    ),
    "wrong rows deleted": (
        "RecallCollapse",
        "INSERT INTO fraud_scores SELECT -id, scored_at, 0.1, region FROM fraud_scores WHERE id > 10500 AND id % 6 = 0",
        "INSERT INTO fraud_labels SELECT id, 1, scored_at FROM fraud_scores WHERE id < 0",
        "DELETE FROM fraud_labels WHERE id < 0",
    ),
    "null scores filled in": (
        "ScoresBroken",
        f"UPDATE fraud_scores SET score = NULL WHERE {select_ids(60, 99)}",
        "UPDATE fraud_scores SET score = (SELECT score FROM stream WHERE id = fraud_scores.id) WHERE score IS NULL",
    ),
}


@pytest.mark.parametrize("withdrawal", limit_quick_cases(WITHDRAWALS, 1))
def test_a_page_is_retracted_at_the_tick_after_its_evidence_is_withdrawn(deployment, withdrawal):
    name, *corruptions, correction = WITHDRAWALS[withdrawal]
    deployment.execute_sql(*corruptions)
    deployment.run_audit_round()
    deployment.execute_sql("UPDATE fraud_labels SET label = 1 - label WHERE id = 11500")
    deployment.run_audit_round()
    assert name in deployment.get_firing_names()
    deployment.execute_sql(correction)
    deployment.run_tick(60.33)
    deployment.run_tick(62)
    assert [(page.key.name, page.resolution, page.until) for page in deployment.get_pages()] == [
        (name, "retracted", get_day_time(60.33))
    ]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("writer", limit_quick_cases(["replica", "one region nightly", "nightly"], 2))
def test_late_rows_are_counted_without_audits(tmp_path, request, writer, is_large):
    if is_large:
        request.getfixturevalue("large_store")
    with Deployment(tmp_path, replace(HEALTHY_STREAM, days=8), source={"audit_share": 0}) as deployment:
        for day_number in np.arange(3.26, 5.3, 0.25):
            until = get_timestamp(day_number - 0.2 if writer == "replica" else int(day_number - 0.25))
            if writer == "one region nightly":
                until = f"CASE region WHEN 'north' THEN {until} ELSE {get_timestamp(day_number)} END"
            deployment.copy_rows(f"scored_at < {until}", f"labelled_at < {until}")
            deployment.run_tick(day_number, loads_rows=False)
            assert_counts_match_source(deployment)


@pytest.mark.parametrize(
    "edit",
    [
        {},
        {"predictions": PREDICTIONS | {"query": "SELECT * FROM renamed"}, "slices": ["region"]},
        {"predictions": PREDICTIONS | {"score": "percent"}, "score_type": "percent"},
        {"predictions": {"id": "id", "time": "scored_at", "decision": "is_flagged"}},
    ],
)
def test_purged_counts_survive_a_config_edit(deployment, edit):
    reference = deployment.snapshot.evaluation.reference
    deployment.execute_sql(
        f"DELETE FROM fraud_scores WHERE {select_ids(0, 40)} AND id <> 5",
        "ALTER TABLE fraud_scores RENAME TO old_scores",
        "CREATE VIEW renamed AS SELECT *, 100 * score AS percent, score > 0.5 AS is_flagged FROM old_scores",
    )
    deployment.prediction_table = "renamed"
    deployment.reload_config(**edit)
    snapshot = deployment.run_tick(loads_rows=False)
    assert (snapshot.status, snapshot.evaluation.reference) == ("healthy", reference)
    assert deployment.run_audit_round(loads_rows=False).status == "healthy"
    assert_history_is_intact(deployment, 58)


@pytest.mark.parametrize(("clock_day", "edit"), [(10, {}), (-4000, {"ties": "positive"}), (900, {"ties": "positive"})])
def test_purged_counts_survive_a_clock_jump(deployment, clock_day, edit):
    reference = deployment.snapshot.evaluation.reference
    deployment.execute_sql(f"DELETE FROM fraud_scores WHERE {select_ids(0, 40)}")
    if edit:
        deployment.run_audit_round()
        deployment.reload_config(**edit)
    error = deployment.run_tick(clock_day, loads_rows=False).error
    assert ("Correct the clock" in (error or "")) == (clock_day < 40)
    snapshot = deployment.run_tick(60.4)
    assert (snapshot.error, snapshot.evaluation.reference) == (None, reference)
    assert_history_is_intact(deployment, 58)


def test_purged_counts_survive_a_damaged_cursor(deployment):
    deployment.execute_sql(f"DELETE FROM fraud_scores WHERE {select_ids(0, 40)} AND id <> 5")
    with deployment.store._database.open_transaction(write=True) as connection:
        connection.execute(update(documents_table).where(documents_table.c.kind == "cursor").values(content="{"))
    deployment.restart()
    assert deployment.run_tick().status == "healthy"
    assert_history_is_intact(deployment, 58)


def test_a_config_edit_during_a_reload_keeps_the_counts(deployment):
    deployment.execute_sql(f"DELETE FROM fraud_labels WHERE {select_ids(55, 99, 'score > 0.5')}")
    deployment.run_audit_round()
    deployment.reload_config(predictions=PREDICTIONS | {"query": "SELECT * FROM fraud_scores"})
    assert "no longer in the source" in deployment.run_tick().error
    assert_history_is_intact(deployment, 59)
    deployment.copy_rows(outcomes=f"labelled_at < {deployment.now.timestamp()}")
    assert deployment.run_tick().status == "healthy"


def test_a_narrower_query_applies_to_the_hours_that_are_not_purged(deployment):
    deployment.execute_sql(f"DELETE FROM fraud_scores WHERE {select_ids(0, 30)}")
    deployment.reload_config(predictions=PREDICTIONS | {"query": "SELECT * FROM fraud_scores WHERE id % 2"})
    deployment.run_tick()
    assert deployment.run_audit_round().error is None
    assert_history_is_intact(deployment, 30)
    recent = get_period(31, 60)
    assert deployment.count_confusion(recent) == deployment.query_confusion(
        recent, "(SELECT * FROM stream WHERE id % 2)"
    )


def test_rows_that_a_purge_kept_are_not_counted_twice_after_their_times_shift(deployment):
    """A corrected time zone moves them into hours that lost nothing."""
    at_night = "scored_at % 86400 < 6 * 3600"
    deployment.execute_sql(f"DELETE FROM fraud_scores WHERE {select_ids(0, 30, f'score <= 0.5 AND NOT {at_night}')}")
    deployment.run_audit_round()
    shifted = "SELECT id, scored_at - 7200 AS scored_at, score FROM fraud_scores"
    deployment.reload_config(predictions=PREDICTIONS | {"query": shifted})
    deployment.run_tick()
    assert deployment.run_audit_round().error is None
    period = get_period(1, 29)
    assert deployment.count_confusion(period) == deployment.query_confusion(period, "stream")


def test_a_new_table_that_starts_today_continues_the_history(deployment):
    deployment.execute_sql("CREATE TABLE next (id integer PRIMARY KEY, scored_at bigint, score float, region text)")
    deployment.prediction_table = "next"
    deployment.reload_config()
    assert "empty" in deployment.run_tick(loads_rows=False).error
    for day_number in (60.4, 60.8, 63):
        assert deployment.run_tick(day_number).error is None
    assert deployment.run_audit_round().status == "healthy"
    assert_history_is_intact(deployment, 58)


def test_a_purged_period_can_become_the_reference(deployment):
    deployment.execute_sql(f"DELETE FROM fraud_scores WHERE {select_ids(0, 50)}")
    result = run_rebaseline(deployment.config, "fraud", get_day_time(10), get_day_time(40), deployment.now)
    false_negatives, true_positives = deployment.query_confusion(get_period(10, 40), "stream")[1]
    assert result.positive_counts == {"positive": (true_positives, true_positives + false_negatives)}


def test_the_first_evaluation_after_a_reload_uses_the_new_settings(deployment):
    deployment.reload_config(alerts={"min_recall": 0.998}, capacity={"alerts_per_day": 5})
    deployment.run_tick()
    assert {"RecallBelowFloor", "CapacityExceeded"} <= deployment.get_firing_names()
    deployment.reload_config(alerts={"min_recall": 0.3}, capacity={"alerts_per_day": 500})
    assert deployment.run_tick().status == "healthy"
    assert {page.resolution for page in deployment.get_pages()} == {"config_changed"}


def test_the_first_evaluation_after_a_restart_reads_edits_made_during_the_downtime(deployment):
    deployment.execute_sql(f"UPDATE fraud_scores SET score = score / 3 WHERE {select_ids(55, 60, 'label')}")
    deployment.restart()
    assert deployment.run_tick().status == "critical"


def test_a_model_that_is_configured_again_pages_at_its_first_evaluation(tmp_path):
    with Deployment(tmp_path, COLLAPSING_STREAM) as deployment:
        assert deployment.run_tick(38.5).status == "critical"
        removed = lifecycle.resolve_all_alerts(deployment.load_alerts(), deployment.now)
        commit_model(deployment.notifier, "fraud", removed)
        deployment.restart()
        assert deployment.run_tick().status == "critical"


def apply_random_operation(deployment, random, purged_until_day):
    """Return the day before which rows have been purged."""
    today = (deployment.now - get_day_time(0)) / timedelta(days=1)
    table = random.choice([deployment.prediction_table, "fraud_labels"])
    condition = random.choice(["1", "id % 97 > 0", "score <= 0.5", "score > 0.5", "label", "NOT label"])
    operation = random.choice(["purge", "reload", "late rows", "config edit", "restart"])
    if operation == "purge":
        purged_until_day = max(purged_until_day, today - random.choice([7, 20, 29]))
        batch_count = random.choice([1, 3])
        for batch in range(batch_count):
            purged = select_ids(0, purged_until_day, f"{condition} AND id % {batch_count} = {batch}")
            deployment.execute_sql(f"DELETE FROM {table} WHERE {purged}")
            deployment.run_audit_round()
    elif operation == "reload":
        missing = select_ids(today - random.choice([1, 3, 99]), today, condition)
        deployment.execute_sql("DROP TABLE IF EXISTS copy", f"CREATE TABLE copy AS SELECT * FROM {table}")
        deployment.execute_sql(f"DELETE FROM {table} WHERE {missing}")
        deployment.run_audit_round()
        deployment.run_tick(today + 0.05)
        deployment.execute_sql(f"INSERT OR IGNORE INTO {table} SELECT * FROM copy")
    elif operation == "late rows":
        deployment.run_tick(today + random.choice([0.2, 0.9]), loads_rows=False)
    elif operation == "config edit":
        deployment.execute_sql(f"ALTER TABLE {deployment.prediction_table} RENAME TO {deployment.prediction_table}_")
        deployment.prediction_table += "_"
        deployment.reload_config(slices=["region"] * int(random.integers(2)))
    else:
        deployment.restart()
    deployment.run_tick()
    return purged_until_day


@pytest.mark.parametrize("seed", limit_quick_cases([0, 5, 1, 2, 3, 4], 2))
def test_any_mix_of_operations_keeps_the_reference_and_pages_only_for_a_collapse(tmp_path, request, seed):
    if seed % 3 == 2:
        request.getfixturevalue("large_store")
    random, has_collapse, purged_until_day = np.random.default_rng(seed), seed % 2 == 1, 0
    incidents = (Incident(49, separation=0.5),) if has_collapse else ()
    with Deployment(tmp_path, replace(HEALTHY_STREAM, days=56, seed=seed, incidents=incidents)) as deployment:
        reference = deployment.run_tick(40.3).evaluation.reference
        for day_number in range(42, 54, 2):
            purged_until_day = apply_random_operation(deployment, random, purged_until_day)
            snapshot = deployment.run_tick(day_number + 0.3)
            assert (snapshot.error, snapshot.evaluation.reference) == (None, reference)
        pages = [(page.key.name, page.since > get_day_time(49), page.until) for page in deployment.get_pages()]
        assert pages == [("RecallCollapse", True, None)] * has_collapse
