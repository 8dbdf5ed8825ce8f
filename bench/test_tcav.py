"""TCAV against Captum: 3 concepts × 20 random sets × 3 layers of ResNet-18, from cold caches."""

import os
import time
import warnings
from pathlib import Path

import pytest
import torch
from sklearn.linear_model import SGDClassifier

from excavate.data.splits import CAV_HELD_OUT, training_mask
from excavate.dropin import captum as ours
from excavate.dropin.captum_parts import train_sets
from excavate.posthoc.subject import load_subject
from excavate.seeding import seeded
from excavate_cem import Capture

DATA = Path(os.environ.get("EXCAVATE_DATA", "data")) / "tcav"
CONCEPTS, RANDOM_SETS, SET_SIZE, ZEBRA = ("striped", "dotted", "zigzagged"), 20, 25, 340
LAYERS = ["layer2", "layer3", "layer4"]


class Clocked(torch.nn.Module):
    """Adds up the time spent in the network's forward passes."""

    def __init__(self, net):
        super().__init__()
        self.net, self.seconds = net, 0.0

    def forward(self, x):
        start = time.perf_counter()
        try:
            return self.net(x)
        finally:
            self.seconds += time.perf_counter() - start


def image_sets(subject):
    def images(folder, count):
        return subject.prepare(sorted(folder.iterdir())[:count])

    sets = [images(DATA / "concepts" / name, SET_SIZE) for name in CONCEPTS]
    return [*sets, *images(DATA / "random", RANDOM_SETS * SET_SIZE).split(SET_SIZE)], images(DATA / "classes/zebra", 25)


pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="set EXCAVATE_DATA to a folder that holds tcav/")


def test_tcav(benchmark, tmp_path):
    theirs = pytest.importorskip("captum.concept")
    subject = load_subject("resnet18.a1_in1k", device="cpu")

    (sets, zebras), seconds = image_sets(subject), {}

    def run(library):
        concepts = [library.Concept(number, f"set{number}", x.split(8)) for number, x in enumerate(sets)]
        pairs = [[concept, random] for concept in concepts[:3] for random in concepts[3:]]
        net, start = Clocked(subject.net), time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            explainer = library.TCAV(
                net, [f"net.{name}" for name in LAYERS], save_path=str(tmp_path / library.__name__)
            )
            explainer.interpret(zebras, pairs, ZEBRA)
        total = time.perf_counter() - start
        accuracies = [float(cav.stats["accs"]) for by_layer in explainer.cavs.values() for cav in by_layer.values()]
        seconds[library] = total, total - net.seconds, sum(accuracies) / len(accuracies)

    benchmark.pedantic(run, (ours,), rounds=1)
    run(theirs)
    for column, title in enumerate(("end to end, s", "after the forward passes, s", "reported CAV accuracy")):
        own, other = seconds[ours][column], seconds[theirs][column]
        print(f"\n{title}: ours {own:.3f}, Captum {other:.3f}, ratio {other / own:.2f}", end="")


def test_cav_accuracy():
    """Captum reports about 0.5 for any two sets, so its classifier is scored here, on our split."""
    subject, accuracies = load_subject("resnet18.a1_in1k", device="cpu"), []
    sets = [Capture(subject.net, LAYERS).activations(x) for x in image_sets(subject)[0]]
    pairs = [(concept, 3 + random) for concept in range(3) for random in range(RANDOM_SETS)]
    with seeded(0, torch.device("cpu")):
        train, y = training_mask(1, [SET_SIZE] * 2)[0], torch.arange(2 * SET_SIZE) < SET_SIZE
    for layer in LAYERS:
        own = train_sets(pairs, {number: each[layer] for number, each in enumerate(sets)}, CAV_HELD_OUT, 0)
        for pair, stats in zip(pairs, own, strict=True):
            x = torch.cat([sets[number][layer] for number in pair])
            fit = SGDClassifier(alpha=0.01, random_state=0).fit(x[train], y[train])
            accuracies.append([float(stats["accs"]), fit.score(x[~train], y[~train])])
    print("\nCAV accuracy, ours and that of Captum's classifier:", torch.tensor(accuracies).mean(0).tolist())
