import io

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from PIL import Image

from excavate import Excavator, InputError, load
from excavate.data.images import read_image
from excavate_cem import ImageEncoder

# Dark on the left and light on the right, and wider than high.
GREY = np.tile(np.repeat(np.array([40, 200], np.uint8), 16), (16, 1))
COLOURS = {"red": (220, 20, 20), "green": (20, 220, 20), "blue": (20, 20, 220), "pink": (220, 20, 220)}


def turned():
    picture, exif = Image.fromarray(np.rot90(GREY)), Image.Exif()
    exif[0x0112] = 6
    return picture, {"exif": exif}


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("grey.png", lambda: (Image.fromarray(GREY), {})),
        ("palette.gif", lambda: (Image.fromarray(GREY).convert("P"), {})),
        ("cmyk.jpg", lambda: (Image.fromarray(GREY).convert("CMYK"), {"quality": 100})),
        ("16-bit.png", lambda: (Image.fromarray(GREY.astype(np.uint16) * 257), {})),
        ("16-bit.tif", lambda: (Image.fromarray(GREY.astype(np.uint16) * 257), {})),
        ("float.tif", lambda: (Image.fromarray(GREY.astype(np.float32) / 255), {})),
        ("clear.png", lambda: (Image.fromarray(np.dstack([0 * GREY] * 3 + [255 - GREY])), {})),
        ("turned.jpg", turned),
    ],
)
def test_images_are_read_as_they_look(tmp_path, name, make):
    picture, options = make()
    picture.save(tmp_path / name, **options)
    assert_allclose(np.asarray(read_image(tmp_path / name, 32), float), np.dstack([GREY] * 3), atol=3)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Noisy squares of four colours. The label is the colour, and the concept is whether it has red in it."""
    folder, random = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    colours = random.choice(list(COLOURS), 400)
    (folder / "día 1").mkdir()
    for number, colour in enumerate(colours):
        pixels = COLOURS[colour] + random.integers(-20, 20, (12, 12, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / "día 1" / f"{number}.png")
    files = [f"día 1\\{number}.png" for number in range(400)]
    frame = pd.DataFrame({"file": files, "colour": colours, "warm": np.isin(colours, ["red", "pink"])})
    frame.to_csv(folder / "t.csv", index=False)
    return folder / "t.csv"


PHOTO_ROLES = ["--label", "colour", "--concepts", "warm", "--image-column", "file", "--epochs", 10]


@pytest.mark.parametrize("kind", ["small cnn", "frozen", "fine-tuned"])
def test_photos_from_table_to_prediction(photos, command, image_model, tmp_path, monkeypatch, kind):
    seen, forward = [], ImageEncoder.forward
    monkeypatch.setattr(ImageEncoder, "forward", lambda self, x: seen.append(len(x)) or forward(self, x))
    options = {
        "small cnn": [],
        "frozen": ["--backbone", image_model],
        "fine-tuned": ["--backbone", image_model, "--fine-tune"],
    }
    status, _, errors = command("--table", photos, *PHOTO_ROLES, *options[kind], "--out", tmp_path)
    assert status == 0, errors
    assert kind == "fine-tuned" or sum(seen) == 400 * (kind == "frozen")
    assert bool(load(tmp_path)._fitted.encoder.weights()) == (kind == "fine-tuned")
    assert "<img" in (tmp_path / "report.html").read_text()
    predicted = pd.read_csv(io.StringIO(command("predict", tmp_path, "--table", photos, "--no-interventions")[1]))
    assert (predicted.prediction == pd.read_csv(photos).colour).mean() > 0.95
    assert predicted.file[3] == "día 1\\3.png"


@pytest.mark.parametrize(
    ("cell", "message"), [("gone.png", "no image"), ("cut.jpg", "Cannot read"), (None, "is empty")]
)
def test_a_bad_file_is_named_with_its_row_before_training(photos, command, tmp_path, cell, message):
    content = io.BytesIO()
    Image.effect_noise((200, 200), 50).save(content, "jpeg")
    (photos.parent / "cut.jpg").write_bytes(content.getvalue()[:3000])
    frame = pd.read_csv(photos)
    frame.loc[398, "file"] = cell
    frame.to_csv(photos.with_name("bad.csv"), index=False)
    status, _, errors = command("--table", photos.with_name("bad.csv"), *PHOTO_ROLES, "--out", tmp_path / "run")
    assert (status, errors.count("\n"), list(tmp_path.iterdir())) == (2, 1, [])
    assert "Row 400" in errors
    assert message in errors


def test_a_timm_model_on_tensors(image_model):
    x, y = torch.randint(256, (40, 1, 9, 9)) / 255, np.arange(40) % 2
    model = Excavator(backbone=image_model, epochs=1, progress=False).fit(x, y)
    assert_allclose(model.predict_proba((x * 255).round().byte()), model.predict_proba(x), atol=1e-5)
    with pytest.raises(InputError, match="from 0 to 1"):
        model.predict(x - 0.5)
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        Excavator(backbone="resnt18", progress=False).fit(x, y)
    with pytest.raises(InputError, match="fine_tune applies"):
        Excavator(fine_tune=True).fit(x, y)


@pytest.mark.parametrize("fine_tune", [[], ["--fine-tune"]])
def test_texts_from_table_to_suggested_names(command, text_model, tmp_path, fine_tune):
    random = np.random.default_rng(0)
    colours = random.choice(list(COLOURS), 600)
    texts = [f"{random.choice(['the', 'a'])} {colour}\n{colour} <b>" for colour in colours]
    texts[:3] = "", f"{colours[1]} " * 50_000, "猫 кошка"
    frame = pd.DataFrame({"text": texts, "colour": colours, "warm": np.isin(colours, ["red", "pink"])})
    frame.to_csv(tmp_path / "t.csv", index=False)
    roles = ["--label", "colour", "--concepts", "warm", "--text-column", "text", "--backbone", text_model, *fine_tune]
    status, _, errors = command("--table", tmp_path / "t.csv", *roles, "--epochs", 15, "--out", tmp_path / "run")
    assert status == 0, errors
    (tmp_path / "words.txt").write_text("\n".join([*COLOURS, "cat", "dog"]))
    assert (
        command("review", tmp_path / "run", "--suggest", tmp_path / "words.txt", "--suggest-with", text_model)[0] == 0
    )
    model = load(tmp_path / "run-reviewed")
    # The first word is a factor too, and may be found as well.
    pairs = zip(model.concepts_[1:], model.metrics_["discovered"], strict=True)
    found = {scores["same_as_class"]: (c.suggestion, c.signs[0].name) for c, scores in pairs if c.parent}
    assert found == {colour: (colour, colour) for colour in COLOURS}
    page = (tmp_path / "run-reviewed" / "report.html").read_text()
    assert "<mark>red</mark> &lt;b&gt;" in page
    assert "Suggested by a model" in page


def test_an_image_text_model_suggests_from_the_list(photos, command, tokeniser, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokeniser), "eos_token_id": tokeniser.sep_token_id}
    config = transformers.CLIPConfig(text_config=text, vision_config=sizes | {"image_size": 8, "patch_size": 4})
    torch.manual_seed(0)
    transformers.CLIPModel(config).save_pretrained(tmp_path / "clip")
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    transformers.CLIPProcessor(pictures, tokeniser).save_pretrained(tmp_path / "clip")
    command("--table", photos, *PHOTO_ROLES, "--out", tmp_path / "run")
    names = load(tmp_path / "run").suggest_names(list(COLOURS), str(tmp_path / "clip"))
    # The weights are random, so this shows only that unlike pictures get unlike words.
    assert len(set(names.values())) > 1
    assert set(names.values()) <= set(COLOURS)
