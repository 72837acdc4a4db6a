from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from monitor.config import load_config
from monitor.config.values import normalize_label, parse_duration, parse_time
from monitor.errors import ConfigError

EXAMPLE = (Path(__file__).parents[2] / "config.example.yaml").read_text()
ENVIRONMENT = {"DATABASE_URL": "postgresql://reader:hunter2@127.0.0.1/risk"}


@pytest.fixture
def load_text(tmp_path):
    def load_text(text, **environment):
        path = tmp_path / "monitor.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(path, ENVIRONMENT | environment)

    return load_text


def edit_example(old, new):
    assert old in EXAMPLE
    return EXAMPLE.replace(old, new)


def test_the_example_config_loads(load_text, tmp_path):
    config = load_text(EXAMPLE)
    model = config.models["card-fraud"]
    assert (model.costs.false_negative, model.outcomes.positive, model.window_hours["7d"]) == (1000, ("1",), 168)
    assert config.state.resolved_url.database == str(tmp_path / "recall-monitor.db")
    assert "hunter2" not in repr(config)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + EXAMPLE.replace("\n", "\r\n"),
        EXAMPLE.encode("utf-16"),
        f"---\n{EXAMPLE}...\n",
        edit_example("prior: 0.01", "prior: 1e-2"),
        edit_example("positive: 1\n", "positive: yes\n"),
        edit_example("positive: 1\n", "positive: [1.0]\n"),
        edit_example("false_negative: 1000", "false_negative: '1_000'"),
        edit_example("every: 1m", "every: 60 seconds\n    slices:"),
        "x-base: &base {source: warehouse, every: 5m}\n" + edit_example("source: warehouse", "<<: *base"),
    ],
    ids=range(9),
)
def test_equivalent_yaml_gives_the_same_models(load_text, text):
    assert load_text(text).models == load_text(EXAMPLE).models


def test_dates_strings_and_variables_are_not_reinterpreted(load_text):
    extra_settings = (
        "reference: {from: 2026-01-01, to: 2026-02-12 10:00:00+02:00}\n    slices: [no, 010, '$${A}', '${A}']"
    )
    model = load_text(edit_example("every: 1m", extra_settings), A="x: #y").models["card-fraud"]
    assert model.slices == ("no", "010", "${A}", "x: #y")
    assert (model.reference.start, model.reference.end) == (
        datetime(2026, 1, 1, tzinfo=UTC),
        datetime(2026, 2, 12, 8, tzinfo=UTC),
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("threshold: 0.5", "treshold: 0.5", r"models\.card-fraud\.treshold: unknown key; did you mean `threshold`"),
        ("time: scored_at", "tme: scored_at", r"predictions\.tme: unknown key; did you mean `time`"),
        ("every: 1m", "every: 1m\n    every: 2m", r"models\.card-fraud \(line \d+\): `every` is given twice"),
        ("${DATABASE_URL}", "${UNSET}", r"sources\.warehouse\.url: .*UNSET is not set"),
        ("${DATABASE_URL}", "postgresql://me:hunter2@x@127.0.0.1/db", r"sources\.warehouse: .*`password`"),
        ("${DATABASE_URL}", "postgresql://me:x@hunter2?y@127.0.0.1/db", r"sources\.warehouse: .*`password`"),
        ("${DATABASE_URL}", "postgresql://me:x@hunter2/y@127.0.0.1/db", r"sources\.warehouse: .*`password`"),
        ("${DATABASE_URL}", "a: hunter2: b", r"line \d+: not valid YAML"),
        ("false_positive: 50", "false_positive: -50", r"costs\.false_positive: should be greater than 0"),
        ("prior: 0.01", "prior: 1%", r"training\.prior: should be a plain number"),
        ("every: 1m", "every: 5", r"every: write a number and a unit"),
        ("[1d, 7d, 28d]", "[90m]", r"windows\[0\]: a window is a whole number of hours"),
        ("[1d, 7d, 28d]", "[1d, 2d, 3d, 4d, 5d, 6d, 7d]", r"windows: may contain at most 6"),
        ("      time: labelled_at\n", "", r"outcomes: late labels cannot be distinguished from final ones"),
        ("      id: id\n", "", r"add both `predictions\.id` and `outcomes\.id`"),
        ("source: warehouse", "source: wh", r"models\.card-fraud\.source: 'wh' is not under `sources`"),
        ("threshold: 0.5", "threshold: 50", r"`threshold` must lie between 0 and 1"),
        ("threshold: 0.5", "threshold: [{value: 1}]", r"threshold\[0\]\.from: is missing"),
        ("threshold: 0.5", "classes: [a, b, c]", r"one `score` cannot rank several classes"),
        ("timezone: UTC", "timezone: Mars", r"timezone: not a time zone"),
        ("every: 1m", "reference: {from: 03/04/2026, to: 2026-05-01}", r"reference\.from: write the year first"),
        ("{team: risk}", "{severity: low}", r"labels: every alert already has the label 'severity'"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(load_text, old, new, message):
    with pytest.raises(ConfigError, match=rf"monitor\.yaml: .*{message}") as error_info:
        load_text(edit_example(old, new))
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2_000_000, "at most 1,000,000 bytes"),
        ("a: " + "[" * 100_000, "nested"),
        ("a: &a [*a]", "nested"),
        (
            "x-0: &n0 [a]\n" + "".join(f"x-{i + 1}: &n{i + 1} [{f'*n{i},' * 9}]\n" for i in range(9)) + "a: *n9",
            "values",
        ),
        ("", "expected the keys"),
        (b"\xff\x00\xfe", "UTF-8"),
    ],
    ids=range(6),
)
def test_oversized_or_unreadable_input_is_rejected(load_text, text, message):
    with pytest.raises(ConfigError, match=message):
        load_text(text)


def iterate_key_paths(tree, path=()):
    for key, value in tree.items():
        yield (*path, key)
        if isinstance(value, dict):
            yield from iterate_key_paths(value, (*path, key))


SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=12), st.dates())
VALUES = st.recursive(SCALARS, lambda v: st.lists(v, max_size=2) | st.dictionaries(st.text(max_size=4), v, max_size=2))


@given(st.sampled_from(list(iterate_key_paths(yaml.safe_load(EXAMPLE)))), VALUES)
def test_any_value_gives_a_config_or_a_config_error(load_text, path, value):
    tree = section = yaml.safe_load(EXAMPLE)
    for key in path[:-1]:
        section = section[key]
    section[path[-1]] = value
    try:
        assert load_text(yaml.safe_dump(tree)).models
    except ConfigError as error:
        assert "monitor.yaml: " in str(error)


@given(st.text("0123456789.-:+ TZsmhdwMy", max_size=25) | st.text(max_size=8))
@pytest.mark.parametrize(
    ("parse", "expected_type"), [(parse_duration, timedelta), (parse_time, datetime), (normalize_label, str)]
)
def test_any_text_gives_a_value_or_an_actionable_error(parse, expected_type, text):
    try:
        assert isinstance(parse(text), expected_type)
    except ValueError as error:
        assert str(error).startswith(("write", "the "))


@given(st.integers(0, 400), st.integers(0, 23), st.integers(0, 59))
def test_duration_parts_are_summed(days, hours, minutes):
    assert parse_duration(f"{days}d{hours}h {minutes} min") == timedelta(days=days, hours=hours, minutes=minutes)
