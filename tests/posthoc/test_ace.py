import json
import shutil

import numpy as np
import pytest
import torch
from skimage.segmentation import slic
from sklearn.metrics import adjusted_rand_score
from torch import nn
from torch.nn import functional

from excavate import InputError
from excavate.data.examples import ExampleReader
from excavate.posthoc import ace
from excavate.posthoc.units import Segments, Spans, without_repeats


def quarters(_):
    return np.arange(4).reshape(2, 2).repeat(16, 0).repeat(16, 1)


@pytest.mark.parametrize("options", [{"resolutions": (4, 16)}, {"mode": "fast"}, {"segments": quarters}])
def test_the_red_square_comes_first_and_removing_it_breaks_the_prediction(squares, options):
    result = ace(squares.net, "1", squares.draw(16, 0, 2), squares.draw(12, 1), 1, clusters=3, **options)
    top = result.concepts[0]
    assert top.finding.significant
    assert torch.stack(result.patches(top)).mean((0, 2, 3)).argmax() == 0
    scores = result.evaluate(squares.draw(6, 0, 2), counts=[0, 1])
    assert (scores["destroying"]["importance"], scores["destroying"]["reverse"]) == ([1, 0], [1, 1])
    assert (scores["sufficient"]["importance"], scores["sufficient"]["reverse"]) == ([0, 1], [0, 0])


def test_whole_images_and_own_clusters(squares):
    images = torch.cat([squares.draw(5, 2), squares.draw(6, 0)])
    result = ace(squares.net, "1", images, None, 1, mode="whole", clusters=lambda vectors: vectors.argmax(1))
    assert [sorted(each.members) for each in result.concepts] == [list(range(5, 11)), list(range(5))]


def test_fine_concepts_lie_within_coarse_ones(squares):
    def levels(image):
        return np.stack([quarters(image), np.arange(16).reshape(4, 4).repeat(8, 0).repeat(8, 1)])

    def by_level_and_colour(vectors):
        return 2 * (torch.arange(len(vectors)) % 20 >= 4) + (vectors[:, 0] > 0.3)

    result = ace(squares.net, "1", squares.draw(8, 0), None, 1, segments=levels, clusters=by_level_and_colour)
    names = {each.name: each.cluster for each in result.concepts}
    assert {each.cluster: names.get(each.parent) for each in result.concepts} == {0: None, 1: None, 2: 0, 3: 1}


def test_segments_and_patches_are_the_plain_ones():
    image = functional.interpolate(torch.rand(1, 3, 6, 6), (64, 64), mode="bilinear")[0]
    image[:, 0, :2] = torch.tensor([0.0, 1])
    kind = Segments([image], [15])
    labels = kind.maps([image])[0][0]
    assert adjusted_rand_score(labels.flatten(), slic(image.permute(1, 2, 0).numpy(), 15, 20, sigma=1).flatten()) > 0.97
    mask = torch.zeros(64, 64, dtype=torch.bool)
    mask[3:20, 40:] = True
    expected = functional.interpolate(image[None, :, 3:20, 40:], (64, 64), mode="bicubic")[0]
    torch.testing.assert_close(kind.alone(image, mask), expected)


def test_a_segment_that_repeats_a_coarser_one_is_dropped():
    maps = np.array([[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 2, 2, 3]])
    assert without_repeats(maps)[1].tolist() == [-1, -1, -1, 1, 1, 2, 2, 3]


def test_spans_of_text(tmp_path):
    words = ["", "tasty", "food", "slow", "staff", "we", "sat", "down", "寿"]
    net = nn.Sequential(nn.EmbeddingBag.from_pretrained(torch.eye(9), padding_idx=0), nn.Linear(9, 2))
    net[1].weight.data, net[1].bias.data = torch.eye(9)[[3, 1]], torch.tensor([0.01, 0])

    def prepare(texts):
        rows = [[words.index(word.strip(",.")) for word in text.split()] for text in texts]
        return torch.tensor([row + [0] * (9 - len(row)) for row in rows])

    texts = ["we sat down, tasty food.", "tasty food, 寿 staff."] * 15 + [""]
    result = ace(net, "0", texts, ["slow staff, we sat."] * 9, 1, clusters=3, prepare=prepare)
    assert all(patch.startswith("tasty food") for patch in result.patches(result.concepts[0]))
    assert result.evaluate(texts, counts=[1])["destroying"]["importance"] == [0]
    assert len(ExampleReader().library(result.save_library(tmp_path / "library"))["concept 1"]) == 30
    assert Spans().maps(["一二。三"])[0][0].tolist() == [0, 0, 0, 1]


def test_groups_of_columns(linear):
    result = ace(linear.net, "0", linear.high(0, 40), linear.random, 0, groups=[[0, 2], [3, 4], [5]], clusters=2)
    assert {int(result.cut.units[number, 2]) for number in result.concepts[0].members} == {0}


@pytest.mark.parametrize(("layer", "target", "message"), [("9", 1, "no layer"), ("1", 7, "no class 7")])
def test_mistakes_are_refused_before_any_cutting(squares, layer, target, message):
    with pytest.raises(InputError, match=message):
        ace(squares.net, layer, squares.draw(5, 0), None, target, segments=lambda _: pytest.fail("cut too early"))


def test_from_ace_to_audit_to_completeness(squares, command, tmp_path):
    (tmp_path / "net.py").write_text(squares.source)
    squares.write(tmp_path / "classes/red", squares.draw(30, 0, 2))
    squares.write(tmp_path / "classes/other", squares.draw(30, 1))
    model, out = ("--model", f"{tmp_path}/net.py:build"), tmp_path / "ace"
    given = (
        "--images",
        tmp_path / "classes",
        "--target",
        "red",
        "--random",
        tmp_path / "classes/other",
        "--layer",
        "1",
    )
    assert command("ace", *model, *given, "--fast", "--clusters", 3, "--out", out).status == 0
    assert json.loads((out / "metrics.json").read_text())["evaluation"]["destroying"]["importance"][1] == 0

    (tmp_path / "expect.txt").write_text("concept 1 matters for red")
    checked = ("--concepts", out / "library", "--expect", tmp_path / "expect.txt", "--out", tmp_path / "audit")
    assert command("audit", *model, *given, *checked).status == 0

    for name, more in {"given": ("--vectors", out / "vectors.npy"), "found": ("--concepts", 1, "--layer", "1")}.items():
        assert (
            command("complete", *model, "--inputs", tmp_path / "classes", *more, "--out", tmp_path / name).status == 0
        )
        assert json.loads((tmp_path / name / "metrics.json").read_text())["completeness"]["projection"]["score"] > 0.9

    browser = shutil.which("chromium")
    if browser:
        with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=browser, args=["--no-sandbox"]).new_page()
            page.goto((out / "report.html").as_uri())
            quiz = page.locator(".quiz").first
            question = quiz.locator("fieldset").first
            question.locator("input").nth(int(question.get_attribute("data-answer"))).check()
            quiz.locator("button").click()
            assert quiz.locator("output").text_content().startswith("1 of 3 right")
