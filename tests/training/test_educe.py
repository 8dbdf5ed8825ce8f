import io
import json

import numpy as np
import pandas as pd
import pytest
import torch

from excavate import Educer, InputError, load
from excavate.encoders.words import Words

FILLER = ["we", "sat", "by", "the", "door", "and", "then", "ate", "寿", "司", "नमस्ते"]
TELLING = {"good": ["tasty", "kind"], "bad": ["stale", "rude"]}


def reviews(count, seed):
    random = np.random.default_rng(seed)
    labels = random.choice(list(TELLING), count)
    words = ([*random.choice(FILLER, random.integers(12)), random.choice(TELLING[label])] for label in labels)
    return [" ".join(random.permutation(each)) for each in words], labels


@pytest.fixture(scope="module")
def vectors(tmp_path_factory):
    path, words = tmp_path_factory.mktemp("words") / "vectors.txt", [*FILLER, *TELLING["good"], *TELLING["bad"]]
    rows = np.random.default_rng(0).normal(size=(len(words), 16)).round(3)
    lines = (" ".join([word, *map(str, row)]) for word, row in zip(words, rows, strict=True))
    path.write_text("\n".join([f"{len(words)} 16", *lines]), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def model(vectors):
    return Educer(4, "cpu", backbone=vectors, progress=False, epochs=15).fit(*reviews(1000, 0))


def test_it_classifies_by_the_bits_alone(model):
    texts, labels = reviews(300, 1)
    assert model.evaluate(texts, labels)["task_accuracy"]["final"] > 0.97
    bits = (model.predict_concepts(texts) > 0.5).astype(float)
    assert np.array_equal(model.predict(texts[::-1], interventions=bits), model.predict(texts))


def test_presence_follows_from_the_excerpts_own_words(model):
    output, excerpts = model.explain(reviews(60, 2)[0])
    for concept in range(4):
        alone = model.explain([each[concept] for each in excerpts])[0]
        torch.testing.assert_close(
            alone.concept_logits[:, concept], output.concept_logits[:, concept], atol=1e-4, rtol=1e-4
        )


def test_a_contextual_encoder_sees_each_word_alone():
    try:
        worded = Words(Educer.__init__.__kwdefaults__["backbone"], torch.device("cpu"))
        (alone, _), (among, _) = (worded.encode([text]).batch([0]) for text in ("good", "not at all good"))
    except InputError as error:
        pytest.skip(f"needs the default text encoder: {error}")
    torch.testing.assert_close(alone[0, 0], among[0, 3], atol=1e-4, rtol=1e-4)


def test_empty_long_and_unknown_texts(model):
    texts = ["", "  ", "we sat " * 20_000 + "rude", "🙂 Привет tasty"]
    output, excerpts = model.explain(texts)
    assert not (output.concept_logits[:2] > 0).any()
    assert excerpts[0] == [""] * 4
    assert model.predict(texts)[2:].tolist() == ["bad", "good"]
    with pytest.raises(InputError, match="limit is 100,000"):
        model.predict(["a " * 100_001])
    with pytest.raises(InputError, match="Row 1 is a NoneType"):
        model.predict(["a", None])


def test_the_command_its_run_folder_and_predict(vectors, command, tmp_path):
    texts, labels = reviews(600, 3)
    frame = pd.DataFrame(
        {"text": [f"<b> {text}" for text in texts], "label": labels, "rude": ["rude" in t for t in texts]}
    )
    frame.to_csv(tmp_path / "t.csv", index=False)
    given = ("--table", tmp_path / "t.csv", "--text-column", "text", "--label", "label", "--backbone", vectors)
    run = tmp_path / "run"
    assert command("educe", *given, "--bank", "rude", "--n-concepts", 3, "--epochs", 20, "--out", run).status == 0
    metrics = json.loads((run / "metrics.json").read_text())
    assert (len(metrics["discovered"]), metrics["bank_size"], metrics["method"]) == (3, 1, "educe")
    page = (run / "report.html").read_text()
    assert "&lt;b" in page
    assert '<mark class="excerpt"' in page
    predicted = pd.read_csv(io.StringIO(command("predict", run, "--table", tmp_path / "t.csv").out))
    assert (predicted.prediction == load(run).predict(frame.text)).all()
    assert (predicted.prediction == labels).mean() > 0.95
    assert predicted["excerpt: concept 1"].notna().any()
    assert "EDUCE model" in command("review", run).err
    assert command("educe", "--resume", "--out", run).status == 0
    assert "needs --table and --text-column" in command("educe", "--out", tmp_path / "other").err
