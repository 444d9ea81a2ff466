"""viewer.html in Chromium, opened as a file. The images are checked in screenshots."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from dcmil_jax.report.heatmaps import slide_figures, viewer
from tests.report.heatmap_fixtures import (
    BLUE,
    compute_bounding_box,
    create_saliency,
    create_scores,
    find_blue_pixels,
    write_marker_slide,
    write_outputs,
)

CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
SPECIAL_ID = "<img src=x onerror=alert(1)><!--<script> 50%41 #?&+'\"\\é"
SLIDE_IDS = ["slide 10", SPECIAL_ID, "slide 9"]
"""In descending order of risk. The last has no slide file."""
HIGHEST_RISK_COLOR = (165, 0, 38)
TILE_SIDE_PX = 32


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def page_path(browser, tmp_path_factory):
    """The page after two commands, of which the second adds the last slide."""
    directory = tmp_path_factory.mktemp("explain")
    slide_paths = dict.fromkeys(SLIDE_IDS[:2], write_marker_slide(directory / "slide.svs"))
    slide_scores = [create_scores(slide_id, saliency=create_saliency()) for slide_id in slide_paths]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(slide_figures, "save_figure", lambda *_: None)
        write_outputs(directory, slide_scores, slide_paths)
        write_outputs(directory, [create_scores(SLIDE_IDS[2])], None, first_risk=-2)
    return directory / viewer.PAGE_NAME


@pytest.fixture(scope="module")
def browser_page(browser):
    page = browser.new_page(viewport={"width": 1000, "height": 560})
    page.set_default_timeout(60_000)
    expect.set_options(timeout=60_000)
    return page


@pytest.fixture
def page(browser_page, page_path):
    """The loaded page. A script error, a dialog or a request to a host fails the test."""
    problems = []

    def record_problem(event):
        problems.append(event)

    def record_remote_request(request):
        if not request.url.startswith(("file:", "data:")):
            problems.append(request.url)

    handlers = {
        "pageerror": record_problem,
        "dialog": record_problem,
        "request": record_remote_request,
    }
    for event_name, handler in handlers.items():
        browser_page.on(event_name, handler)
    browser_page.goto(page_path.as_uri())
    wait_for_slide(browser_page, SLIDE_IDS[0])
    yield browser_page
    for event_name, handler in handlers.items():
        browser_page.remove_listener(event_name, handler)
    assert not problems


def wait_for_slide(page, slide_id):
    expect(page.get_by_role("heading", level=1)).to_have_text(slide_id)
    expect(page.locator("#content")).to_have_attribute("aria-busy", "false")


def get_listed_ids(page):
    return page.locator("tbody .slide-id").all_text_contents()


def capture_map(page):
    """Returns the RGB pixels of the slide's viewport, once its images are decoded."""
    page.locator("#map image").evaluate_all("images => Promise.all(images.map(i => i.decode()))")
    png = page.screenshot(clip=page.locator("#map").bounding_box())
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), int)


def set_opacity(page, percent):
    page.get_by_label("Outlines").uncheck()
    page.get_by_label("Opacity").fill(str(percent))


def locate_marker(page):
    """Returns the left, top, right and bottom of the blue tile on the page."""
    map_box = page.locator("#map").bounding_box()
    offset = np.tile([map_box["x"], map_box["y"]], 2)
    return compute_bounding_box(find_blue_pixels(capture_map(page))) + offset


def test_slides_start_in_descending_risk_and_sort_by_a_column(page):
    assert get_listed_ids(page) == SLIDE_IDS
    page.get_by_role("button", name="Patient risk").click()
    assert get_listed_ids(page) == SLIDE_IDS[::-1]
    page.locator("th", has_text="Slide").click()
    assert get_listed_ids(page) == [SPECIAL_ID, "slide 9", "slide 10"]

    page.get_by_role("searchbox").fill("SLIDE 1")
    assert get_listed_ids(page) == ["slide 10"]


def test_opacity_fades_from_the_slide_to_the_aligned_heatmap(page):
    set_opacity(page, 0)
    marker_box = compute_bounding_box(find_blue_pixels(capture_map(page)))
    set_opacity(page, 100)
    is_highest_risk = np.abs(capture_map(page) - HIGHEST_RISK_COLOR).max(-1) < 10
    np.testing.assert_allclose(compute_bounding_box(is_highest_risk), marker_box, atol=4)

    x, y = marker_box[:2] + 15
    set_opacity(page, 60)
    marker_luminance = np.dot(BLUE, (0.3, 0.59, 0.11))
    expected_color = 0.4 * marker_luminance + 0.6 * np.array(HIGHEST_RISK_COLOR)
    np.testing.assert_allclose(capture_map(page)[y, x], expected_color, atol=8)
    page.keyboard.press("h")
    np.testing.assert_allclose(capture_map(page)[y, x], BLUE, atol=8)

    set_opacity(page, 100)
    page.get_by_role("combobox").select_option("Saliency at 20x")
    expected_color = slide_figures.SALIENCY_COLOR_MAP.to_rgba(0.25, bytes=True)[:3]
    np.testing.assert_allclose(capture_map(page)[y, x], expected_color, atol=3)


def test_wheel_zooms_about_the_pointer_and_drag_pans(page):
    set_opacity(page, 0)
    initial_box = locate_marker(page)
    assert page.locator("#scale-bar").text_content() == "20 µm"
    marker_width_um, bar_width = (
        0.5 * TILE_SIDE_PX,
        page.locator("#scale-bar").bounding_box()["width"],
    )
    assert bar_width / 20 == pytest.approx((initial_box[2] - initial_box[0]) / marker_width_um, 0.1)

    anchor = initial_box[2:] - 10
    page.mouse.move(*anchor.tolist())
    expect(page.locator("#tile-tooltip")).to_have_text("Tile risk 1.00 · x 224 px, y 128 px")
    initial_view_box = page.locator("#map").get_attribute("viewBox")
    page.mouse.wheel(0, -250)
    expect(page.locator("#map")).not_to_have_attribute("viewBox", initial_view_box)
    expected_corner = anchor + 2 * (initial_box[:2] - anchor)
    np.testing.assert_allclose(locate_marker(page)[:2], expected_corner, atol=5)

    page.mouse.down()
    page.mouse.move(*(anchor - (90, 40)).tolist(), steps=2)
    page.mouse.up()
    np.testing.assert_allclose(locate_marker(page)[:2], expected_corner - (90, 40), atol=5)
    page.get_by_role("button", name="Fit").click()
    np.testing.assert_allclose(locate_marker(page), initial_box, atol=1)


def test_highest_tile_is_the_marker_and_selecting_it_zooms_to_it(page):
    assert page.locator("#highest button").all_text_contents() == ["1.00", *["\u22120.20"] * 5]
    assert page.locator("#lowest button").count() == 6
    page.locator("#highest button").first.click()
    rgb = capture_map(page)
    left, top, right, bottom = compute_bounding_box(find_blue_pixels(rgb))
    np.testing.assert_allclose([top + bottom, left + right], rgb.shape[:2], atol=20)
    assert bottom - top > 0.6 * min(rgb.shape[:2])
    set_opacity(page, 100)
    assert not find_blue_pixels(capture_map(page)[:-40]).any()  # Without the legend.


def test_slide_id_with_markup_and_url_syntax_is_text(page):
    page.keyboard.press("ArrowDown")
    wait_for_slide(page, SPECIAL_ID)
    page.reload()
    wait_for_slide(page, SPECIAL_ID)
    preview = page.locator("tr[aria-current] img")
    assert preview.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0


def test_features_without_a_slide_have_a_heatmap_and_tile_positions(page):
    page.get_by_role("button", name="slide 9").click()
    wait_for_slide(page, "slide 9")
    assert page.locator("#highest button").first.text_content() == "x 224 px\ny 128 px1.00"
    set_opacity(page, 100)
    rgb = capture_map(page)[:-40]  # Without the legend.
    left, _, right, _ = compute_bounding_box(np.abs(rgb - HIGHEST_RISK_COLOR).max(-1) < 10)
    tiles_left, _, tiles_right, _ = compute_bounding_box(np.ptp(rgb, axis=-1) > 25)
    assert tiles_right == pytest.approx(right, abs=2)
    assert tiles_right - tiles_left == pytest.approx(5 * (right - left), abs=8)


def test_page_of_1000_slides_loads_only_the_selected_slide(page, tmp_path):
    risks = [None, *range(999)]
    table = pd.DataFrame({"slide_id": [f"s{index}" for index in range(1000)], "risk": risks})
    viewer.write_page(tmp_path, table.assign(model_id=["first", "second"] * 500))
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto((tmp_path / viewer.PAGE_NAME).as_uri())
    expect(page.locator("#load-error")).to_be_visible()
    expect(page.locator("#model-warning")).to_be_visible()
    assert [url.rpartition("/")[2] for url in urls if url.endswith(".js")] == ["s999.js"]
    assert len(urls) < 200
    page.get_by_role("button", name="Patient risk").click()
    listed_ids = get_listed_ids(page)
    assert (listed_ids[0], listed_ids[-1]) == ("s1", "s0")
