"""Checkpoints with each code base's keys, against the formulas of its forward pass."""

import os

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from excavate import Excavator, InputError, load
from excavate.runs.initial import import_described
from excavate_cem import Preprocessing, import_cem

C, E = 11, 3  # more than ten concepts, so that their numbers do not sort as text
ACTIVATIONS = {"leakyrelu": nn.LeakyReLU, "relu": nn.ReLU, "sigmoid": nn.Sigmoid, None: nn.Identity}
KEYS = {
    "discovery": ("concept_embedding_generators", "scoring_function", "label_predictor"),
    "reference": ("concept_context_generators", "concept_prob_generators", "c2y_model"),
}


def small_cnn(latent):
    layers = [
        m
        for inputs in (2, 16, 16, 16)
        for m in (nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.LeakyReLU())
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * 5 * 5, latent))


class Original(nn.Module):
    def __init__(
        self,
        base,
        encoder,
        activation="leakyrelu",
        scorers=1,
        hidden=(),
        outputs=4,
        extra=0,
        sigmoidal=False,
        bare=False,
    ):
        super().__init__()
        self.pre_concept_model, self.extra, self.sigmoidal = encoder, extra, sigmoidal
        self.generators = [
            nn.Linear(20, 2 * E) if bare else nn.Sequential(nn.Linear(20, 2 * E), ACTIVATIONS[activation]())
            for _ in range(C)
        ]
        self.scorers = [nn.Linear(2 * E, 1) for _ in range(scorers)]
        widths = [C * (E + extra), *hidden, outputs]
        layers = [m for i in range(len(hidden) + 1) for m in (nn.Linear(widths[i], widths[i + 1]), nn.LeakyReLU())]
        scorer = self.scorers[0] if base == "discovery" else nn.ModuleList(self.scorers)
        self.head = [nn.Sequential(*layers[:-1])]
        for key, module in zip(KEYS[base], (nn.ModuleList(self.generators), scorer, *self.head), strict=True):
            self.add_module(key, module)

    def forward(self, x):
        latent, chances, mixed = self.pre_concept_model(x), [], []
        for i, generator in enumerate(self.generators):
            pair = generator(latent).sigmoid() if self.sigmoidal else generator(latent)
            p = self.scorers[i % len(self.scorers)](pair).sigmoid()
            chances.append(p)
            mixed += [p * pair[:, :E] + (1 - p) * pair[:, E:]] + [p] * self.extra
        return torch.cat(chances, 1), self.head[0](torch.cat(mixed, 1))


def saved(original, x, path):
    original(x)  # moves the batch statistics off their first values
    torch.save(original.eval().state_dict() | {"loss_task.weight": torch.ones(4), "horizon_limit": torch.ones(1)}, path)
    return path


@pytest.mark.parametrize(
    ("base", "options"),
    [
        ("discovery", {"hidden": (128, 128)}),
        ("reference", {}),
        ("reference", {"activation": "relu", "scorers": C, "hidden": (7,) * 6}),
        ("reference", {"activation": "sigmoid", "outputs": 1}),
        ("reference", {"activation": None}),
        ("reference", {"bare": True, "extra": 1}),
        ("reference", {"sigmoidal": True}),
    ],
)
def test_outputs_match_the_original_and_survive_a_run(tmp_path, base, options):
    torch.manual_seed(0)
    original, x = Original(base, small_cnn(20), **options), torch.randn(40, 2, 5, 5)
    unrecorded = {"activation": options.get("activation", "leakyrelu"), "sigmoidal_embedding": "sigmoidal" in options}
    model = import_cem(saved(original, x, tmp_path / "cem.pt"), **unrecorded)
    y = np.arange(40) % model.n_classes
    Excavator(initial=model, max_concepts=0, progress=False).fit(x, y).save(tmp_path / "run")
    chances, logits = original(x)
    for each in (model, load(tmp_path / "run", device="cpu").model_):
        assert_close(each(x).concept_logits.sigmoid(), chances)
        assert_close(each(x).task_logits, functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits)


def test_a_resnet_is_recognised_and_runs_frozen(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    original, x = Original("discovery", torchvision.models.resnet18(num_classes=20)), torch.rand(20, 3, 299, 299)
    path = saved(original, x[:2], tmp_path / "cem.pth")
    Excavator(initial=path, max_concepts=0, progress=False).fit(x, np.arange(20) % 4).save(tmp_path / "run")
    assert_close(load(tmp_path / "run").predict_concepts(x[:2]), original((x[:2] - 0.5) / 2)[0], atol=1e-4, rtol=0)


def test_a_resnets_preprocessing_is_checked_or_stated(tmp_path):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    original, x = Original("reference", torchvision.models.resnet18(num_classes=20)), torch.rand(20, 3, 64, 64)
    for _ in range(30):
        original((x[:2] - 0.5) / 0.5)
    path, y = saved(original, x[:2], tmp_path / "cem.pth"), np.arange(20) % 4
    large = torch.rand(20, 3, 299, 299)
    for images, cause in ((x, r"\[64, 64\] pixels"), (large[:1] - 0.5, "normalised twice"), (large[:8], "contrast")):
        with pytest.raises(ValueError, match=f"{cause}.*--preprocessing"):
            import_cem(path)(images)
    with pytest.raises(InputError, match="--preprocessing"):
        Excavator(initial=path, max_concepts=0, progress=False).fit(x, y)
    for model in (
        import_cem(path, preprocessing=Preprocessing(64, 0.5, 0.5)),
        import_described(path, None, "64,.5,.5"),
    ):
        Excavator(initial=model, max_concepts=0, progress=False).fit(x, y).save(tmp_path / "run", overwrite=True)
        assert_close(load(tmp_path / "run").predict_concepts(x), original((x - 0.5) / 0.5)[0], atol=1e-4, rtol=0)
    with pytest.raises(InputError, match="a size, a mean and a std"):
        import_described(path, None, "64,half")


def test_another_encoder_must_be_supplied(tmp_path):
    original, x = Original("reference", nn.Linear(6, 20)), torch.randn(9, 6)
    path = saved(original, x, tmp_path / "cem.pt")
    with pytest.raises(ValueError, match="backbone=net"):
        import_cem(path)
    with pytest.raises(ValueError, match="do not fit"):
        import_cem(path, nn.Linear(5, 20))
    assert_close(import_cem(path, nn.Linear(6, 20))(x).task_logits, original(x)[1])


def test_other_files_are_refused_and_no_code_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    custom = Original("reference", nn.Identity()).state_dict() | {"c2y_model.1.running_mean": torch.ones(4)}
    cases = {
        "could run code": {"a": Trap()},
        "Bottleneck": {"x2c_model.weight": torch.ones(1)},
        "custom module": custom,
    }
    for message, content in cases.items():
        torch.save(content, tmp_path / "file.pt")
        with pytest.raises(ValueError, match=message):
            import_cem(tmp_path / "file.pt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("activation", ["leakyrelu", "sigmoid", None])
def test_what_a_checkpoint_does_not_record_is_checked_on_the_rows(tmp_path, activation):
    torch.manual_seed(0)
    original, x = Original("reference", nn.Identity(), activation), torch.randn(400, 20)
    concepts, y = (x[:, :C] > 0).float(), 2 * (x[:, 0] > 0) + (x[:, 1] > 0)
    optimiser = torch.optim.Adam(original.parameters(), 0.03)
    for _ in range(100):
        chances, logits = original(x)
        optimiser.zero_grad()
        (functional.cross_entropy(logits, y) + functional.binary_cross_entropy(chances, concepts)).backward()
        optimiser.step()
    model = Excavator(initial=saved(original, x, tmp_path / "cem.pt"), max_concepts=0, progress=False)
    assert_close(model.fit(x, y, concepts).predict_concepts(x), original(x)[0])
    with pytest.raises(ValueError, match="concept 1 predicts concept 11"):
        model.fit(x, y, concepts.flip(1))
    with pytest.raises(ValueError, match="in sorted order, 1 predicts 4"):
        model.fit(x, 3 - y, concepts)
