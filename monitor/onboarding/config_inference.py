"""Infers the join and the model settings from sampled tables, and writes them as a commented YAML config."""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml
from pydantic import ValidationError

from monitor.config import Model, Source
from monitor.config.model import DEFAULT_THRESHOLDS
from monitor.config.values import normalize_label
from monitor.errors import ConfigError, DataError, MonitorError, SourceError
from monitor.formatting import escape_unprintable
from monitor.onboarding.column_roles import (
    BINARY_VALUES,
    DECISION_WORDS,
    ENTITY_WORDS,
    ID_WORDS,
    LABEL_WORDS,
    OUTCOME_TABLE_WORDS,
    POSITIVE_CLASS_WORDS,
    SCORE_WORDS,
    STOP_WORDS,
    TIME_WORDS,
    WEAK_LABEL_WORDS,
    ColumnSample,
    TableSample,
    find_categorical_columns,
    find_decision_column,
    find_label_column,
    find_label_time_column,
    find_prediction_time_column,
    find_score_column,
    find_score_columns,
    is_unambiguous_label,
    sample_tables,
    tokenize_name,
)
from monitor.sources.backfill import count_positive_only_labels, get_history_hours, introspect_source
from monitor.sources.sql.codes import MAX_DISTINCT_LABELS, NULL_KEYS, normalize_value
from monitor.sources.sql.database import Database
from monitor.sources.sql.schema import split_qualified_name
from monitor.sources.sql.times import MIN_VALID_TIMESTAMP
from monitor.time_utils import HOURS_PER_WEEK, SECONDS_PER_HOUR, Period, floor_to_hour, get_system_time

# Policy: the most joins that are tested in SQL, and the outcome ids that each test looks up.
_MAX_JOIN_ATTEMPTS, _JOIN_SAMPLE_ROWS = 10, 200
# Policy: the fractions of distinct values above which a column is preferred as a join key, can be one without an id
# word in its name, and is considered unique.
_MIN_KEY_DISTINCT_FRACTION, _MIN_UNNAMED_KEY_DISTINCT_FRACTION, _MIN_UNIQUE_FRACTION = 0.2, 0.5, 0.99
# Policy: the most distinct values of a status column that is used as the label, and of a suggested slice column.
_MAX_STATUS_VALUES, _MAX_SUGGESTED_SLICE_VALUES = 5, 20
# Policy: limits on the length of the output.
_MAX_SUGGESTED_SLICES, _MAX_MODELS, _MAX_LISTED_TABLES = 3, 50, 20
# Policy: the length of the period that is checked for positive-only labels.
_LABEL_CHECK_HOURS = 4 * HOURS_PER_WEEK
# Policy: label values that are not assigned to a class.
_PENDING_LABELS = {"pending", "unknown", "open", "unsure", "unreviewed", "in_review", "review", "null", "none", "na"}

_CONFIG_HEADER = """\
# Written by `recall-monitor init`. Check each line marked "guess", then run:
#   recall-monitor validate -c THIS_FILE
#   recall-monitor run -c THIS_FILE
"""
_OPTIONAL_MODEL_SETTINGS = """\
    # costs: {false_negative: 1000, false_positive: 50}  # to be told the cheapest threshold
    # capacity: {false_alarms_per_day: 200}  # what your reviewers can take
    # alerts: {min_recall: 0.5}  # a floor to page under
"""
_CONFIG_FOOTER = """\
# Without `notify`, alerts show only on the status page and in the gauges.
# notify:
#   alertmanager: [{url: "http://localhost:9093"}]
#   apprise: [{url: "${SLACK_URL}"}]"""


class InferredValue(NamedTuple):
    """A config value, with the reason that is written as its YAML comment."""

    value: Any
    reason: str


# Each value is an `InferredValue` or nested `Settings`. A key that starts with # is commented out in the YAML.
Settings = dict[str, Any]


class OutcomeJoin(NamedTuple):
    outcome_table: TableSample
    label: ColumnSample | None  # None if every row of `outcome_table` is a positive
    prediction_id: ColumnSample
    outcome_id: ColumnSample


def generate_config(url: str, tables: tuple[str, ...] = ()) -> str:
    """Return the YAML config inferred from `tables` at `url`, or from all tables if none is given."""
    try:
        source = Source.model_validate({"url": url})
    except ValidationError:
        raise ConfigError(
            "The argument is not a database URL such as postgresql://user@host/db or sqlite:///file.db. "
            "In a password, write @ as %40, : as %3A, / as %2F and % as %25."
        ) from None
    with Database(source) as database:
        models = infer_models(database, sample_tables(database, tables))
    text = f"{_CONFIG_HEADER}sources:\n  database:\n{_format_source_url(source)}models:\n"
    for name, settings in models.items():
        text += f"  {_format_yaml_value(name)}:\n    source: database\n"
        text += "".join(_generate_yaml_lines(settings, depth=2)) + _OPTIONAL_MODEL_SETTINGS
    return text + _CONFIG_FOOTER


def infer_models(database: Database, samples: list[TableSample]) -> dict[str, Settings]:
    """Return the settings, by model name, of the models in the most likely predictions table that has labels."""
    candidates = [
        table
        for table in samples
        if find_prediction_time_column(table) and (find_score_columns(table) or find_decision_column(table))
    ]
    candidates.sort(key=_rank_prediction_table, reverse=True)
    for table in candidates:
        if settings := _infer_model_settings(database, table, [sample for sample in samples if sample is not table]):
            models = _split_by_model_column(database, table, settings)
            if _has_positive_only_labels(database, next(iter(models.values()))):
                reason = "only positives are recorded for unflagged rows, so there no outcome means negative"
                settings["outcomes"]["missing"] = InferredValue({"flagged": "unknown", "unflagged": "negative"}, reason)
            return models
    tables = ", ".join(sample.name for sample in samples[:_MAX_LISTED_TABLES]) or "none"
    missing = f"true labels for the table {candidates[0].name!r}" if candidates else "table with a time and a score"
    raise DataError(
        f"Found no {missing} (tables read: {tables}). Tables need some rows to be recognised. "
        "Name the right ones with --table, or start from config.example.yaml."
    )


def find_outcome_join(database: Database, table: TableSample, other_tables: list[TableSample]) -> OutcomeJoin | None:
    """Return the highest-ranked join from the predictions in `table` to an outcome table whose ids match."""
    joins, score = [], find_score_column(table)
    for other in other_tables:
        label = _find_outcome_label(other, score.name_words if score else set())
        if label or other.name_words & POSITIVE_CLASS_WORDS:
            pairs = [
                (prediction_id, outcome_id)
                for prediction_id in _find_id_columns(table, other)
                for outcome_id in _find_id_columns(other, table)
            ]
            joins += [OutcomeJoin(other, label, *pair) for pair in pairs]
    candidates = sorted(joins, key=lambda join: _rank_join(table, join), reverse=True)[:_MAX_JOIN_ATTEMPTS]
    return next((join for join in candidates if _has_matching_ids(database, table, join)), None)


def _find_outcome_label(sample: TableSample, score_words: set[str]) -> ColumnSample | None:
    for column in find_categorical_columns(sample):  # e.g. the label `sepsis` for the score `sepsis_risk`
        if column.name_words & score_words - SCORE_WORDS - DECISION_WORDS - STOP_WORDS and _is_binary_label(column):
            return column
    label = find_label_column(sample)
    if label and is_unambiguous_label(label, None):
        return label
    is_named = label and label.name_words & (LABEL_WORDS | WEAK_LABEL_WORDS | POSITIVE_CLASS_WORDS)
    if sample.name_words & POSITIVE_CLASS_WORDS:  # e.g. `chargebacks`, where every row is usually a positive
        return label if label and is_named and _is_binary_label(label) else None
    if not sample.name_words & OUTCOME_TABLE_WORDS:
        return label if is_named else None
    statuses = [column for column in find_categorical_columns(sample) if len(column.value_counts) <= _MAX_STATUS_VALUES]
    return label or next(
        (column for column in statuses if column.name_words & {"decision", "status", "value", "resolution"}), None
    )


def _is_binary_label(column: ColumnSample) -> bool:
    return column.value_counts.keys() <= BINARY_VALUES and not column.name_words & (DECISION_WORDS | ID_WORDS)


def _find_id_columns(sample: TableSample, other: TableSample) -> list[ColumnSample]:
    """Return the columns with an id word, and the mostly distinct ones that end in `id` or also occur in `other`."""
    key_names = {column.name for column in other.columns} | {
        column.name for column in sample.columns if column.name.endswith("id")
    }
    return [
        column
        for column in sample.columns
        if column.name_words & ID_WORDS
        or (
            column.name in key_names
            and column.distinct_fraction > _MIN_UNNAMED_KEY_DISTINCT_FRACTION
            and not _is_measurement(column)
        )
    ]


def _is_measurement(column: ColumnSample) -> bool:
    is_time = column.is_time and (column.name_words & TIME_WORDS or not column.numeric_values)
    return bool(
        is_time or column.name_words & {"index", "amount"} or any(number % 1 for number in column.numeric_values)
    )


def _rank_join(table: TableSample, join: OutcomeJoin) -> tuple[bool | int, ...]:
    """Return a sort key, higher for a more likely join. It uses names, because any two serial ids overlap."""
    prediction_words, outcome_words = (
        join.prediction_id.name_words - ID_WORDS,
        join.outcome_id.name_words - ID_WORDS,
    )
    is_foreign_key = (
        outcome_words & (table.name_words | {"prediction"})
        if not prediction_words
        else prediction_words & join.outcome_table.name_words and not outcome_words
    )
    has_equal_names = bool(prediction_words) and prediction_words == outcome_words
    if is_foreign_key or (has_equal_names and not prediction_words & ENTITY_WORDS):
        rank = 5
    elif (prediction_words | outcome_words) & ENTITY_WORDS:
        rank = 2 if has_equal_names else 0
    else:
        rank = (4 if prediction_words else 3) if outcome_words else 1
    is_unambiguous = join.label is None or is_unambiguous_label(join.label, None)
    is_key = join.prediction_id.distinct_fraction > _MIN_KEY_DISTINCT_FRACTION
    is_outcome_table = bool(join.outcome_table.name_words & OUTCOME_TABLE_WORDS)
    return is_key, rank > 0, is_unambiguous or is_outcome_table, rank, join.label is not None, is_outcome_table


def _has_matching_ids(database: Database, table: TableSample, join: OutcomeJoin) -> bool:
    quote = database.dialect.quote_identifier
    sample_sql = f"SELECT {quote(join.outcome_id.name)} AS id FROM {join.outcome_table.sql} t LIMIT {_JOIN_SAMPLE_ROWS}"
    try:
        matches = database.fetch_value(
            f"SELECT COUNT(*) FROM ({sample_sql}) o "
            f"WHERE o.id IN (SELECT {quote(join.prediction_id.name)} FROM {table.sql} p)"
        )
    except SourceError:  # the two ids have incompatible types
        return False
    return bool(matches) or not join.outcome_id.cells  # an empty outcome table cannot disprove the join


def _rank_prediction_table(sample: TableSample) -> tuple[bool, ...]:
    scores = find_score_columns(sample)
    is_named = bool(sample.name_words & (SCORE_WORDS | DECISION_WORDS | {"inference", "scored"}))
    has_exact_score_name = any(column.has_only_words(SCORE_WORDS | DECISION_WORDS) for column in scores)
    has_score_word = any(column.name_words & (SCORE_WORDS | DECISION_WORDS) for column in scores)
    return has_score_word or is_named, has_exact_score_name, is_named, bool(scores)


def _infer_model_settings(database: Database, table: TableSample, other_tables: list[TableSample]) -> Settings | None:
    time, label = find_prediction_time_column(table), find_label_column(table)
    assert time
    predictions: Settings = {"table": InferredValue(table.name, "the likeliest table of predictions")}
    outcome_table, outcomes = table, Settings()
    is_labelled = label and label.non_null_values and is_unambiguous_label(label, find_score_column(table))
    if not is_labelled and (join := find_outcome_join(database, table, other_tables)):
        outcome_table, label = join.outcome_table, join.label
        predictions["id"] = InferredValue(join.prediction_id.name, f"its values occur in {outcome_table.name}")
        outcomes["table"] = InferredValue(outcome_table.name, "it joins the predictions")
        outcomes["id"] = InferredValue(join.outcome_id.name, "it holds the predictions' ids")
    elif label is None:
        return None
    predictions["time"] = InferredValue(time.name, "when the row was scored")

    if label:
        outcomes["label"], label_counts = (
            InferredValue(label.name, "the true class"),
            _count_values(database, outcome_table, label),
        )
    else:
        del outcomes["table"]
        query = InferredValue(
            f"SELECT t.*, 1 AS is_positive FROM {outcome_table.sql} t", "each of its rows is a positive"
        )
        outcomes, label_counts = (
            {"query": query, **outcomes, "label": InferredValue("is_positive", "see the query")},
            Counter("1"),
        )
    if label_time := find_label_time_column(outcome_table, label, time):
        outcomes["time"] = InferredValue(label_time.name, "when the outcome became known")
    else:
        outcomes["maturity"] = InferredValue(
            0, "labels are final at once. If they come late, say how late, such as 30d"
        )
    model: Settings = {"predictions": predictions, "outcomes": outcomes}
    decision = find_decision_column(table, label)
    if not (decision or find_score_columns(table)):
        return None
    if not _add_multiclass_settings(database, table, decision, label_counts, model):
        _add_binary_label_settings(label_counts, outcomes)
        _add_score_and_decision_settings(database, table, decision, model)
    slices = [
        column.name
        for column in find_categorical_columns(table)
        if 1 < len(column.value_counts) <= _MAX_SUGGESTED_SLICE_VALUES and not column.numeric_values
    ]
    used_columns = {
        setting.value for part in (predictions, outcomes) for setting in part.values() if isinstance(setting.value, str)
    }
    if slice_names := [name for name in slices if name not in used_columns][:_MAX_SUGGESTED_SLICES]:
        model["# slices"] = InferredValue(
            slice_names, "columns with few values; remove the first # to watch each value too"
        )
    return model


def _count_values(database: Database, sample: TableSample, column: ColumnSample) -> Counter[str]:
    """Count the normalized values over the whole table, because a sample may lack a rare class."""
    name, counts = database.dialect.quote_identifier(column.name), Counter[str]()
    for value, count in database.fetch_rows(
        f"SELECT {name}, COUNT(*) FROM {sample.sql} t WHERE {name} IS NOT NULL "
        f"GROUP BY {name} LIMIT {MAX_DISTINCT_LABELS}"
    ):
        counts[normalize_label(normalize_value(value))] += int(count)
    return Counter({key: count for key, count in counts.items() if key not in NULL_KEYS})


def _add_multiclass_settings(
    database: Database, table: TableSample, decision: ColumnSample | None, label_counts: Counter[str], model: Settings
) -> bool:
    """If there are over two classes with matching scores or decisions, add them to `model` and return True."""
    classes = [name for name, _ in label_counts.most_common()]
    if len(classes) < 3:
        return False
    columns = find_score_columns(table)
    scores = {name: [column.name for column in columns if tokenize_name(name) <= column.name_words] for name in classes}
    if all(scores.values()):
        model["predictions"]["scores"] = InferredValue(
            {name: matches[0] for name, matches in scores.items()}, "named alike"
        )
    elif (
        decision
        and len(decision_counts := _count_values(database, table, decision)) > 2
        and decision_counts.keys() & label_counts.keys()
    ):
        model["predictions"]["decision"] = InferredValue(decision.name, "the predicted class")
        model["classes"] = InferredValue(list(dict.fromkeys([*classes, *decision_counts])), "the values of the label")
    else:
        return False
    return True


def _add_binary_label_settings(label_counts: Counter[str], outcomes: Settings) -> None:
    classes = [name for name, _ in label_counts.most_common() if name not in _PENDING_LABELS]
    if classes and (set(classes) <= BINARY_VALUES or set(classes) >= {"0", "1"}):
        positive, negative = ["1"], ["0"] if "0" in classes else [name for name in classes if name != "1"]
    else:
        positive = [name for name in classes if name in POSITIVE_CLASS_WORDS] or classes[-1:]
        negative = [name for name in classes if name not in positive]
    if positive and not label_counts.keys() <= {"1", *(name for name in negative if name in BINARY_VALUES)}:
        outcomes["positive"] = InferredValue(positive, "the rare class")
        if negative:
            outcomes["negative"] = InferredValue(negative, "the common class; any other value counts as unlabelled")
    if positive and not negative:
        outcomes["missing"] = InferredValue("negative", "only positives are recorded, so no outcome means negative")


def _add_score_and_decision_settings(
    database: Database, table: TableSample, decision: ColumnSample | None, model: Settings
) -> None:
    predictions = model["predictions"]
    if score := find_score_column(table):
        predictions["score"] = InferredValue(score.name, "the score of the rare class")
        low, high = min(score.numeric_values), max(score.numeric_values)
        score_type = "margin" if low < 0 or high > 100 else "percent" if high > 1 else "probability"
        model["score_type"] = InferredValue(score_type, f"the sampled scores run from {low:.3g} to {high:.3g}")
        if not decision:
            threshold = _infer_threshold(table, score, DEFAULT_THRESHOLDS[score_type])
            model["threshold"] = InferredValue(
                threshold, "CHECK THIS: recall depends on the threshold that you really use"
            )
    if decision:
        predictions["decision"] = InferredValue(
            decision.name, "what the model decided; it takes the place of a threshold"
        )
        decision_counts = _count_values(database, table, decision)
        mode = decision_counts.most_common(1)[0][0]
        if not decision_counts.keys() <= BINARY_VALUES:
            flagged_values = [name for name in decision_counts if name != mode] or ["1"]
            predictions["flagged"] = InferredValue(flagged_values, f"every value but {mode!r}")


def _infer_threshold(table: TableSample, score: ColumnSample, default: float) -> float:
    """Return the logged threshold, else `default`, or the 99th percentile of `score` if `default` flags every row."""
    logged = [
        column.numeric_values[-1]
        for column in table.columns
        if column.numeric_values and column.name_words & {"threshold", "cutoff"}
    ]
    if logged and min(score.numeric_values) <= logged[0] <= max(2 * default, *score.numeric_values):
        return logged[0]
    return (
        default
        if min(score.numeric_values) <= default
        else sorted(score.numeric_values)[len(score.numeric_values) * 99 // 100]
    )


def _split_by_model_column(database: Database, table: TableSample, settings: Settings) -> dict[str, Settings]:
    """Return one entry for each value of a model-name column, so that the models' recalls are not pooled."""
    id_setting = settings["predictions"].get("id")
    # Consecutive versions are one model. Versions that score the same ids run in parallel and are separate models.
    has_repeated_ids = any(
        id_setting and column.name == id_setting.value and column.distinct_fraction < _MIN_UNIQUE_FRACTION
        for column in table.columns
    )
    model_words = {"model", "name", *(["id", "version"] if has_repeated_ids else [])}
    dialect, models = database.dialect, {}
    for column in [
        column
        for column in find_categorical_columns(table)
        if "model" in column.name_words and column.name_words <= model_words
    ][:1]:
        name = dialect.quote_identifier(column.name)
        distinct_sql = (
            f"SELECT DISTINCT {name} FROM {table.sql} t WHERE {name} IS NOT NULL ORDER BY 1 LIMIT {_MAX_MODELS}"
        )
        for (value,) in database.fetch_rows(distinct_sql):
            query = f"SELECT * FROM {table.sql} t WHERE {name} = {dialect.build_literal(normalize_value(value))}"
            predictions = {
                "query": InferredValue(query, "one of several models in the table"),
                **settings["predictions"],
            }
            del predictions["table"]
            models[str(value) or "unnamed"] = settings | {"predictions": predictions}
    return models if len(models) > 1 else {split_qualified_name(table.name)[-1]: settings}


def _has_positive_only_labels(database: Database, settings: Settings) -> bool:
    """Return whether unflagged rows have only positive labels in the oldest weeks, whose labels are most complete."""
    try:
        model, now = Model.model_validate({"source": "database", **_extract_values(settings)}), get_system_time()
        start = floor_to_hour(now) - get_history_hours(model)
        reader, _ = introspect_source(database, model, start, now.timestamp(), now.timestamp())
        first_time = reader.find_boundary_time(
            "predictions.time", start * SECONDS_PER_HOUR
        ) or reader.find_boundary_time("predictions.time", MIN_VALID_TIMESTAMP)
        hour = int((first_time or now.timestamp()) // SECONDS_PER_HOUR)
        counts = reader.read_counts(Period(hour, min(hour + _LABEL_CHECK_HOURS, floor_to_hour(now) + 1)))
    except (MonitorError, ValidationError):  # `validate` reports the error
        return False
    return count_positive_only_labels(model, counts) > 0


def _extract_values(settings: Settings) -> dict[str, Any]:
    uncommented = {key: setting for key, setting in settings.items() if not key.startswith("#")}
    return {
        key: setting.value if isinstance(setting, InferredValue) else _extract_values(setting)
        for key, setting in uncommented.items()
    }


def _format_source_url(source: Source) -> str:
    """Return the source's YAML lines, with secrets replaced by environment variables."""
    url = source.resolved_url._replace(password=None).render_as_string()
    if source.redact_secrets(str(source.resolved_url.query)) != str(source.resolved_url.query):
        return "    url: ${DATABASE_URL}  # set this environment variable to the URL\n"
    password = "    password: ${DATABASE_PASSWORD}  # set this environment variable\n"
    return f"    url: {_format_yaml_value(url)}\n{password if source.resolved_url.password else ''}"


def _generate_yaml_lines(settings: Settings, depth: int) -> Iterator[str]:
    for key, setting in settings.items():
        if isinstance(setting, InferredValue):
            yield (
                f"{'  ' * depth}{key}: {_format_yaml_value(setting.value)}"
                f"  # guess: {escape_unprintable(setting.reason)}\n"
            )
        else:
            yield f"{'  ' * depth}{key}:\n"
            yield from _generate_yaml_lines(setting, depth + 1)


def _format_yaml_value(value: Any) -> str:
    """Return `value` as one line of YAML, with `${` escaped against variable substitution."""
    style = '"' if isinstance(value, str) and not value.isprintable() else None
    text = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, width=sys.maxsize, allow_unicode=True, sort_keys=False
    )
    return text.strip()[1:-1].replace("${", "$${")
