import shutil

import numpy as np
import pytest

from excavate import Excavator, load

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\">" + "x" * 80


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-background-networking"])


@pytest.mark.parametrize("width", [360, 1280])
def test_the_page_is_offline_fits_the_screen_and_keeps_names_as_text(browser, run, tmp_path, width):
    path = load(run).review(rename={"discovered 1": HOSTILE}).report(tmp_path / "report.html")
    page, problems = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
    page.on("pageerror", lambda error: problems.append(error))
    page.goto(path.as_uri())
    assert problems == []
    assert page.evaluate("document.documentElement.scrollWidth") == width
    assert page.locator("#concept-2 h3").inner_text().startswith(HOSTILE)
    assert page.locator("img").count() == 0
    assert [title.split()[0] for title in page.locator("h2").all_inner_texts()] == [
        *("Accuracy", "Hierarchy", "Discovered", "Intervention", "Single", "Provided")
    ]
    assert page.locator(".tree .tree a").count() == page.locator("svg.map").count() == 8
    assert page.locator("#concept-3 h4").all_inner_texts() == [
        *("Distinguishing columns", "Prototypes", "Near misses", "Effect on each class", "Its set (t-SNE)")
    ]


def test_a_review_typed_in_the_page_is_applied(browser, run, command, tmp_path):
    page = browser.new_page()
    page.goto((run / "report.html").as_uri())
    page.fill("#concept-2 input", 'a "small" é')
    page.select_option("#concept-3 select", label="merge into discovered 1")
    page.select_option("#concept-4 select", label="merge into discovered 2")
    page.select_option("#concept-5 select", label="drop")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(tmp_path / "review.json")
    assert command("review", run, tmp_path / "review.json", "--out", tmp_path / "out")[0] == 0
    before, after = load(run).concepts_, load(tmp_path / "out").concepts_
    assert [concept.name for concept in after[2:4]] == ['a "small" é', "discovered 5"]
    assert after[2].size == (load(run).labels_[:, :3].max(1) == 1).sum() > before[2].size


@pytest.mark.parametrize(
    ("rows", "label", "reason"),
    [(100, "noise", "too few"), (900, "concept", "already explain"), (900, "noise", "noise")],
)
def test_with_nothing_to_find_the_page_says_why(tmp_path, rows, label, reason):
    random = np.random.default_rng(0)
    concept = random.integers(2, size=rows)
    x, y = random.normal(size=(rows, 6)), concept if label == "concept" else random.integers(2, size=rows)
    x[:, 0] += 8 * concept
    model = Excavator(epochs=6, progress=False).fit(x, y, concept)
    assert reason in model.metrics_["nothing_found"]
    assert model.metrics_["nothing_found"] in model.report(tmp_path / "page.html").read_text()


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 2, 4)])
def test_image_arrays_are_shown_as_pictures_even_with_no_concepts_provided(tmp_path, shape):
    random = np.random.default_rng(0)
    y = random.integers(3, size=600)
    x = random.normal(size=(3, *shape))[y] + 0.3 * random.normal(size=(600, *shape))
    model = Excavator(epochs=6, progress=False).fit(x, y)
    page = model.report(tmp_path / "page.html").read_text()
    assert [concept.parent for concept in model.concepts_] == [None] * 3
    assert page.count("<img") == 3 * (8 + 4) + 4
    assert page.count("This is just the class") == 3
