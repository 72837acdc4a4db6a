"""The pages in a real Chromium, read from files and from the daemon."""

from dataclasses import replace

import pytest

from monitor.results import CAUSES
from monitor.views.html import render_backtest_page, render_runbook_page, render_status_page
from tests.support.daemon import run_demo
from tests.support.servers import find_program
from tests.views import scenarios
from tests.views.scenarios import NOW

playwright = pytest.importorskip("playwright.sync_api")

OFFLINE_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=find_program("chromium"), args=OFFLINE_FLAGS)


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield a function that opens HTML. The test fails if the page logs a message or requests another URL."""
    file, page, violations = tmp_path / "page.html", browser.new_page(offline=True), []
    page.clock.install()
    page.on("console", lambda message: violations.append(message.text))
    page.on("pageerror", violations.append)
    page.on("request", lambda request: request.url.startswith(file.as_uri()) or violations.append(request.url))

    def load_html(html, viewport=DESKTOP, scheme="light"):
        file.write_text(html, encoding="utf-8")
        page.set_viewport_size(viewport)
        page.emulate_media(color_scheme=scheme)
        page.goto(file.as_uri())
        return page

    yield load_html
    page.close()
    assert not violations


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


@pytest.mark.parametrize("scenario", scenarios.SNAPSHOT_FACTORIES)
def test_each_state_fits_a_phone(open_page, scenario):
    page = open_page(render_status_page([scenario()], NOW, live=True), PHONE)
    assert page.locator(".status-header .badge").text_content() == scenario().status
    assert not has_horizontal_overflow(page)


def test_the_overview_backtest_and_runbook_fit_a_phone(open_page):
    snapshots = [scenario() for scenario in scenarios.SNAPSHOT_FACTORIES]
    for html in (
        render_status_page(snapshots, NOW, live=True),
        render_backtest_page(snapshots, NOW),
        render_runbook_page(),
    ):
        assert not has_horizontal_overflow(open_page(html, PHONE))


@pytest.mark.parametrize("viewport", [DESKTOP, PHONE])
def test_the_headline_and_the_action_need_no_scrolling(open_page, viewport):
    snapshot = scenarios.make_collapsed_snapshot()
    page = open_page(render_status_page([snapshot], NOW, live=True), viewport)
    action = page.locator(".action").first
    assert page.locator("h1").inner_text() == "Recall has collapsed"
    assert snapshot.firing_alerts[0].explanation.action in action.inner_text()
    assert action.bounding_box()["y"] + action.bounding_box()["height"] < viewport["height"]


def test_only_the_selected_window_is_visible_before_and_after_the_reload(open_page):
    page = open_page(render_status_page([scenarios.make_healthy_snapshot()], NOW, live=True))
    windows = scenarios.make_healthy_snapshot().evaluation.windows
    assert f"{windows['7d'].row_count:,} rows" in page.locator(".panel:visible").inner_text()
    page.get_by_role("link", name="Last 28d").click()
    with page.expect_event("load"):
        page.clock.fast_forward("01:01")
    assert f"{windows['28d'].row_count:,} rows" in page.locator(".panel:visible").inner_text()


def test_html_in_a_slice_value_is_escaped(open_page):
    page = open_page(render_status_page([scenarios.make_slice_collapse_snapshot()], NOW, live=False))
    assert scenarios.SCRIPT_ELEMENT in page.locator(".slices:visible").inner_text()
    assert page.locator("script, #made").count() == 0
    assert "claims & <i>returns</i>" in page.title()


def test_the_overview_of_a_file_links_to_each_model(open_page):
    page = open_page(
        render_status_page(
            [replace(scenarios.make_healthy_snapshot(), name="calm"), scenarios.make_collapsed_snapshot()],
            NOW,
            live=False,
        )
    )
    page.get_by_role("link", name="calm").click()
    assert page.locator(":target .status-header b").text_content() == "calm"


def test_dark_mode_is_light_text_on_a_dark_page(open_page):
    page = open_page(render_status_page([scenarios.make_collapsed_snapshot()], NOW, live=True), scheme="dark")
    get_red_channel = "name => parseInt(getComputedStyle(document.body)[name].slice(4))"
    assert page.evaluate(get_red_channel, "backgroundColor") < 50 < 200 < page.evaluate(get_red_channel, "color")


def test_the_daemon_serves_a_page_that_reloads_and_links_to_the_runbook(browser):
    page, violations = browser.new_page(), []
    page.clock.install()
    page.on("console", lambda message: violations.append(message.text))
    with run_demo() as demo:
        page.goto(f"http://{demo.address}/")
        with page.expect_event("load"):
            page.clock.fast_forward("01:01")
        assert page.inner_text("h1").startswith("Recall has collapsed")
        page.locator(".action a").first.click()
        assert page.locator(":target").inner_text() in CAUSES
    assert not violations
