import re
from dataclasses import replace
from datetime import timedelta
from html import escape, unescape
from urllib.parse import parse_qs

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jinja2 import UndefinedError, nodes
from jinja2.runtime import LoopContext

from monitor import results
from monitor.alerts.definitions import ALERT_DEFINITIONS
from monitor.results import CAUSES, Alert, AlertKey, Explanation
from monitor.stats.intervals import Estimate
from monitor.stats.thresholds import OperatingPoint
from monitor.views import summary
from monitor.views.html import (
    charts,
    render_backtest_page,
    render_runbook_page,
    render_status_page,
    svg,
    template_environment,
)
from monitor.views.html.svg import Chart
from tests.support.rows import make_model
from tests.views import scenarios
from tests.views.scenarios import NOW


def render_page(snapshot, live=True):
    return render_status_page([snapshot], NOW, live=live)


def extract_links(html):
    return [unescape(link) for link in re.findall(r'(?:href|src)="(.*?)"', html)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("make_snapshot", scenarios.SNAPSHOT_FACTORIES)
def test_a_static_page_is_self_contained_and_formats_every_value(make_snapshot):
    for html in render_page(make_snapshot(), live=False), render_backtest_page([make_snapshot()], NOW):
        assert all(link.startswith(("#", "data:")) for link in extract_links(html))
        assert not re.search(r"\b(nan|inf|None)\b|<script|onload", html)


def test_an_undefined_template_name_raises_an_error():
    with pytest.raises(UndefinedError):
        template_environment.from_string("{% if snapshot.absent %}{% endif %}").render(snapshot=object())


@pytest.mark.parametrize("name", template_environment.list_templates(["html"]))
def test_templates_use_only_existing_attributes(name):
    """Unlike rendering, this also covers the branches that no snapshot reaches."""
    modules = {key: template_environment.globals[key] for key in ("charts", "formatting", "summary")}
    classes = [Estimate, OperatingPoint, summary.SliceRow, svg.Axis, svg.Chart, svg.SvgShape, dict, list, LoopContext]
    classes += [value for value in vars(results).values() if isinstance(value, type)]
    attributes = {key for value in classes for key in (*dir(value), *getattr(value, "__annotations__", ()))}
    source, _, _ = template_environment.loader.get_source(template_environment, name)
    for node in template_environment.parse(source).find_all(nodes.Getattr):
        module = modules.get(getattr(node.node, "name", None))
        assert node.attr in (dir(module) if module else attributes), f"line {node.lineno}"


def test_the_page_has_every_chart():
    titles = set(re.findall(r'role="img" aria-label="(.*?)"', render_page(scenarios.make_collapsed_snapshot())))
    assert titles >= {
        "Recall against accuracy",
        "When RecallCollapse fired",
        "Cost against threshold",
        "Scores against the reference",
        "Reliability",
        "Precision against recall",
        "ROC curve",
        "Prior",
        "Label lag",
    }


def test_the_cost_chart_marks_each_threshold_at_its_position():
    window = scenarios.make_collapsed_snapshot().evaluation.windows["7d"]
    chart, threshold = charts.build_cost_chart(window, "probability"), window.threshold
    values = [threshold.live, threshold.recommended, threshold.bayes_on_score, threshold.capacity]
    assert [line.x for line in chart.vertical_lines] == pytest.approx(chart.x_axis.get_positions(values), abs=0.01)


def test_the_overview_is_sorted_by_urgency_and_links_to_each_model():
    snapshots = [
        scenarios.make_learning_snapshot(),
        scenarios.make_slice_collapse_snapshot(),
        scenarios.make_source_failure_snapshot(),
    ]
    overview = render_status_page(snapshots, NOW, live=True)
    names = [parse_qs(link[1:])["model"][0] for link in extract_links(overview) if link.startswith("?")]
    assert names == [scenarios.make_slice_collapse_snapshot().name, "payments", "new-model"]
    assert "2 of 3 models need attention" in " ".join(overview.split())
    model_page = render_status_page(snapshots, NOW, live=True, only="new-model")
    assert "Still learning" in model_page
    assert "payments" not in model_page
    assert not [link for link in extract_links(overview + model_page) if link.startswith(("/", "http"))]


def test_an_unknown_model_name_renders_the_overview_with_a_notice():
    html = render_status_page([scenarios.make_healthy_snapshot()], NOW, live=True, only=scenarios.SCRIPT_ELEMENT)
    assert "There is no model named" in html
    assert "?model=card-fraud" in extract_links(html)
    assert "<script" not in html


def test_stale_metrics_are_marked_even_during_a_critical_alert():
    assert "These figures are" not in render_page(scenarios.make_collapsed_snapshot())
    assert "These figures are 3 hours old" in render_page(scenarios.make_source_failure_snapshot())
    snapshot = replace(scenarios.make_collapsed_snapshot(), error="timed out")
    html = render_status_page([snapshot], NOW + timedelta(days=2), live=True)
    assert all(text in html for text in ("Recall has collapsed", "timed out", "These figures are 2 days old"))


def test_the_reason_for_an_undefined_recall_is_shown():
    snapshot = scenarios.make_flagged_labels_only_snapshot()
    assert escape(snapshot.evaluation.windows["7d"].undefined["recall"]) in escape(unescape(render_page(snapshot)))


def test_a_firing_slice_is_listed_first():
    snapshot = scenarios.make_slice_collapse_snapshot()
    first_row = summary.rank_slices(snapshot, snapshot.evaluation.windows["7d"], "region")[0]
    assert (first_row.value, first_row.is_firing) == (scenarios.SCRIPT_ELEMENT, True)


@pytest.mark.parametrize(
    "name_and_cause", [*((name, None) for name in ALERT_DEFINITIONS), *(("RecallCollapse", cause) for cause in CAUSES)]
)
def test_every_alert_links_to_its_runbook_section(name_and_cause):
    name, cause = name_and_cause
    severity = ALERT_DEFINITIONS[name].severity
    alert = Alert(AlertKey(name), Explanation("What happened.", "What to do.", cause), NOW, severity=severity)
    html = render_page(replace(scenarios.make_starting_snapshot(), episodes=(alert,)))
    (anchor,) = [link.removeprefix("runbook#") for link in extract_links(html) if link.startswith("runbook#")]
    assert f'id="{anchor}"' in render_runbook_page()


def test_the_runbook_has_no_broken_link():
    html = render_runbook_page()
    assert all(f'id="{link[1:]}"' in html for link in extract_links(html) if link.startswith("#"))
    assert not [link for link in extract_links(html) if ".md" in link]


def test_an_undefined_value_leaves_a_gap_and_is_not_drawn_as_zero():
    chart = Chart(svg.make_linear_axis("", 0, 4, str), svg.make_percent_axis())
    chart.add_line(range(5), [1, 0.5, None, 0.25, float("nan")], "blue")
    assert chart.paths[0].path == "M0,0 250,500h0M750,750h0"


@pytest.mark.filterwarnings("error")
@given(st.sampled_from(["probability", "percent", "margin"]), st.lists(st.floats(0, 1, width=32), min_size=1))
def test_any_scores_get_an_ordered_axis_with_a_few_distinct_labels(score_type, fractions):
    scale = {"probability": 1, "percent": 100, "margin": -1e6}[score_type]
    values = sorted(fraction * scale for fraction in fractions)
    axis = svg.make_score_axis("", values, score_type)
    positions = axis.get_positions(values).tolist()
    assert positions == sorted(positions)
    assert -1e-6 <= positions[0] <= positions[-1] <= 100 + 1e-6
    assert 1 <= len(axis.ticks) <= 5


SCORE_TRANSFORMS = {
    "constant": (lambda score: score * 0 + 0.2, {}),
    "votes": (lambda score: score.round(), {}),
    "deciles": (lambda score: score.round(1), {}),
    "narrow": (lambda score: 0.49 + score / 50, {}),
    "sharp": (lambda score: 1 / (1 + (1 / score - 1) ** 12), {}),
    "percent": (lambda score: 100 * score, {"score_type": "percent"}),
    "huge margin": (lambda score: 1e9 * (score - 0.5), {"score_type": "margin"}),
    "null": (lambda score: score * float("nan"), {}),
}


@pytest.mark.filterwarnings("error::RuntimeWarning:monitor.views")
@pytest.mark.parametrize("row_count", [0, 1, 2000])
@pytest.mark.parametrize("kind", SCORE_TRANSFORMS)
def test_degenerate_scores_and_tiny_tables_are_rendered(kind, row_count):
    transform, settings = SCORE_TRANSFORMS[kind]
    rows = scenarios.generate_rows(start=NOW - timedelta(days=2), days=2, rows_per_day=1000)
    rows["score"] = transform(rows["score"])
    model = make_model(windows=["7d"], slices=["region"], **scenarios.COST_SETTINGS, **settings)
    html = render_page(scenarios.evaluate_snapshot("model", rows[:row_count], model))
    assert "Recall, last 7d" in html
    assert not re.search(r"\b(nan|inf|None)\b", html)
