"""The paper's other tasks, its baselines and its scores."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import homogeneity_score

from excavate import Excavator, InputError, discover, load
from excavate.data.tasks import TASKS, load_task
from excavate.encoders import augmented
from excavate.evaluation import quality
from excavate.evaluation.bank import Bank
from excavate_cem import CBM, ImageEncoder


def numbered(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{number}\t{value}\n" for number, value in enumerate(values, 1)))


def photograph(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 30), (shade, 9, 9)).save(path)


@pytest.mark.parametrize("name", ["dsprites", "cub", "awa"])
def test_missing_data_gets_an_address_and_a_layout(tmp_path, name):
    with pytest.raises(InputError, match=r"https://.*DIR/"):
        load_task(name, tmp_path)


def test_dsprites_keeps_unrotated_images_with_their_own_factors(tmp_path):
    random = np.random.default_rng(0)
    factors = random.integers([1, 3, 6, 4, 32, 32], size=(5000, 6))
    images = np.zeros((5000, 64, 64), np.uint8)
    images[:, 0, :6] = factors
    np.savez_compressed(
        tmp_path / "dsprites_ndarray_co1sh3sc6or40x32y32_64x64.npz", imgs=images, latents_classes=factors
    )
    task = load_task("dsprites", tmp_path)
    _, shape, scale, turn, x, y = task.test.x[:, 0, 0, :6].T
    assert not turn.any()
    assert np.array_equal(task.test.y, 2 * (x > 15) + (y > 15) + shape + scale)
    assert np.array_equal(task.test.concepts, np.stack([x > 15, shape == 0, scale > 2], 1))
    assert np.array_equal(task.test.bank[:, task.bank_names.index("heart")], shape == 2)
    assert len(task.train.y) == int(0.6 * (factors[:, 3] == 0).sum())
    assert "subset" in task.notes[0]


def test_cub_takes_the_majority_of_visible_training_images(tmp_path):
    root, names = tmp_path / "CUB_200_2011", [f"{1 + i // 5:03}.Bird/{i}.jpg" for i in range(10)]
    numbered(root / "images.txt", names)
    numbered(root / "classes.txt", ["001.Auk", "002.Jay"])
    numbered(root / "image_class_labels.txt", [1] * 5 + [2] * 5)
    numbered(root / "train_test_split.txt", [1, 1, 1, 0, 0] * 2)
    numbered(tmp_path / "attributes.txt", ["has_wing_color::blue" if i == 1 else f"a{i}" for i in range(312)])
    (root / "attributes").mkdir()
    # The auk's wing is hidden in two images, and the jay's is blue mostly in test images.
    votes = ["1 3", "0 1", "0 1", "0 3", "0 3", "1 3", "0 3", "0 3", "1 3", "1 3 0"]
    lines = (f"{i + 1} {a + 1} {votes[i] if a == 1 else '0 3'} 1.5\n" for i in range(10) for a in range(312))
    (root / "attributes/image_attribute_labels.txt").write_text("".join(lines))
    for name in names[:-1]:
        photograph(root / "images" / name)
    task = load_task("cub", tmp_path)
    assert (task.test.y.tolist(), task.test.concepts[:, 0].tolist()) == (["Auk", "Auk", "Jay"], [1, 1, 0])
    assert (task.concept_names[0], len(task.concept_names), len(task.bank_names)) == ("light wing", 30, 112)
    assert "runs on the 2 that are" in task.notes[0]
    assert "1 of these" in task.notes[1]


def test_awa_takes_the_papers_species_where_all_are_there(tmp_path):
    root, matrix = tmp_path / "Animals_with_Attributes2", np.random.default_rng(0).integers(2, size=(50, 85))
    numbered(root / "classes.txt", [f"animal+{i}" for i in range(50)])
    numbered(root / "predicates.txt", [f"p{i}" for i in range(85)])
    np.savetxt(root / "predicate-matrix-binary.txt", matrix, "%d")
    for i in range(250):
        photograph(root / f"JPEGImages/animal+{i % 50}/{i}.jpg")
    task = load_task("awa", tmp_path)
    assert ([len(each.y) for each in (task.train, task.validation, task.test)], task.notes) == ([32, 8, 10], [])
    species = [int(path.stem) % 50 for path in task.train.x]
    assert np.array_equal(task.train.bank, matrix[species][:, [*range(33), 43, 44, 45]])
    assert np.array_equal(task.train.concepts, matrix[species, :5])
    assert TASKS["awa"].arguments("quick")["subconcepts"] is False
    shutil.rmtree(root / "JPEGImages/animal+41")
    assert "runs on the 49" in load_task("awa", tmp_path).notes[0]


def test_the_papers_photo_backbone_is_augmented_trained_and_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(augmented, "_SIDE", 32)
    monkeypatch.setattr(
        augmented, "ImageEncoder", lambda _, pretrained, **o: ImageEncoder("test_resnet", pretrained=False, **o)
    )
    paths, y = [tmp_path / f"é {i}.png" for i in range(30)], np.arange(30) % 2
    for path, label in zip(paths, y, strict=True):
        photograph(path, 50 + 150 * label)
    model = Excavator("paper", 0, "cpu", backbone="paper-resnet", epochs=1, progress=False).fit(paths, y, y[:, None])
    backbone, rows = model.model_.backbone, augmented.Paths().encode(paths[:1] * 2)
    assert torch.equal(*backbone.images(rows))
    assert not torch.equal(*backbone.train().images(rows))
    assert np.array_equal(load(model.save(tmp_path / "run")).predict_proba(paths), model.predict_proba(paths))


def test_steps_of_a_scale_are_subconcepts_of_its_threshold():
    torch.manual_seed(0)
    scale, kind = torch.randint(6, (3000,)), torch.randint(3, (3000,))
    latent = scale[:, None] * torch.randn(24) + torch.randn(3, 24)[kind] + 0.5 * torch.randn(3000, 24)
    provided = torch.stack([scale > 2, kind == 0], 1).float()
    found = discover(latent[:, None, :4].expand(-1, 2, -1), provided, scale + kind, latent)
    bank = torch.cat([scale[:, None] == torch.arange(6), kind[:, None] == torch.arange(1, 3)], 1)
    assert (Bank([], bank, None).match(found.labels)[0] > 0.95).tolist() == [True] * 8


@pytest.mark.parametrize("related", [True, False])
def test_groups_of_classes_are_found_only_where_classes_are_related(related):
    torch.manual_seed(0)
    y = torch.arange(600) % 12
    latent = (torch.randn(12, 100) + related * torch.randn(4, 100).repeat_interleave(3, 0))[y] + 2 * torch.randn(
        600, 100
    )
    provided = (y[:, None] >> torch.arange(4) & 1).float()
    labels = discover(torch.randn(600, 4, 3), provided, y, latent).labels
    groups = {frozenset(y[column == 1].tolist()) for column in labels.T}
    families = {frozenset(range(start, start + 3)) for start in (0, 3, 6, 9)}
    within = [{group for group in groups if group <= family} for family in families]
    assert all(within) and set().union(*within) == groups if related else not groups


def test_chance_is_high_only_where_the_class_fixes_the_bank():
    torch.manual_seed(0)
    y = torch.arange(1000) % 10
    on, by_class, by_row = (y[:, None] < 2).float(), torch.rand(10, 40)[y] < 0.3, torch.rand(1000, 40) < 0.3
    assert Bank([], by_class.float(), None).chance(on, y) > 0.55
    assert Bank([], by_row.float(), None).chance(on, y) < 0.1


def test_quality_scores_tell_pure_from_leaky_and_from_noise():
    torch.manual_seed(0)
    truth = (torch.rand(800, 3) < 0.5).float()
    pure, noise = truth[..., None] + 0.05 * torch.randn(800, 3, 3), torch.randn(800, 3, 3)
    leaky = pure + 0.3 * truth[:, None]
    assert quality.concept_alignment(pure, truth) > 0.98 > 0.75 > quality.concept_alignment(noise, truth)
    assert quality.oracle_impurity(pure, truth) < 0.15 < 0.6 < quality.oracle_impurity(leaky, truth)
    assert quality.niche_impurity(pure, truth) == pytest.approx(0.475, abs=0.05)
    assert quality.niche_impurity(noise + leaky, truth) > 0.55
    labels, clusters = truth[:, 0].long(), torch.randint(200, (800,))
    assert quality._homogeneity(labels, clusters) == pytest.approx(homogeneity_score(labels, clusters), abs=1e-4)


def test_a_cbm_predicts_from_its_concepts_alone():
    model = CBM(torch.nn.Identity(), 5, 2, 3)
    assert torch.equal(*model(torch.randn(2, 5), torch.tensor([[1.0, 0], [1, 0]])).task_logits)


@pytest.mark.slow
def test_reproduce_writes_every_figure_and_does_nothing_twice(command, tmp_path):
    options = ("reproduce", "--tasks", "digits-add", "--seeds", "0", "--max-concepts", 2, "--out", tmp_path, "--epochs")
    assert command(*options, 1).status == 0
    results = (tmp_path / "results.json").read_text()
    for result in json.loads(results)["tasks"]["digits-add"]["methods"].values():
        assert list(result["models"]) == ["excavated", "CEM", "CBM", "black box"]
        assert (len(result["steps"]), len(result["interventions"]["provided, then discovered"])) == (3, 5)
        assert result["steps"][-1]["task accuracy"] == result["statistics"]["Accuracy"]
    page = (tmp_path / "report.html").read_text()
    assert all(title in page for title in ("Figure 2", "Figure 3", "Figure 6", "Figure 7", "Table 3"))
    assert "Training" not in command(*options, 1).err
    assert (tmp_path / "results.json").read_text() == results
    assert "choose another --out" in command(*options, 2).err
