"""ACE's evaluations, and checks of TCAV, on an ImageNet model and a folder with classes/, concepts/ and random/.

Usage: python bench/imagenet_concepts.py FOLDER segments|fast|calibration|agreement [SEED [MODEL]]
"""

import sys
from pathlib import Path

import numpy as np
import torch

from excavate.posthoc import ace, tcav
from excavate.posthoc.stages import default_layers
from excavate.posthoc.subject import class_called, load_subject

folder, job, seed = Path(sys.argv[1]), sys.argv[2], int((sys.argv[3:] or [0])[0])
subject = load_subject((sys.argv[4:] or ["resnet18.a1_in1k"])[0])
generator = np.random.default_rng(seed)
random = sorted((folder / "random").iterdir())


def sets_in(name):
    return {own.name: list(generator.permutation(sorted(own.iterdir()))) for own in sorted((folder / name).iterdir())}


def calibration():
    """How often a random set is called significant."""
    pool = subject.prepare(random)
    concepts = {f"random {i}": torch.utils.data.Subset(pool, generator.permutation(len(pool))[:30]) for i in range(400)}
    zebras, layers = subject.prepare(classes["zebra"][:30]), default_layers(subject, random[:2])
    for test in ("permutation", "t-test"):
        frame = tcav(subject.net, layers, concepts, pool, zebras, 340, test=test, pool="mean", seed=seed).to_frame()
        rates = (frame.p_value <= 0.05).groupby(frame.layer).mean().to_dict()
        print(test, rates, "corrected:", frame.significant.sum())


def agreement():
    """How well the effects follow the real shifts of the logits, with the command's default layers and pooling."""
    inputs = {class_called(name, subject.class_names): images[:20] for name, images in classes.items()}
    layers, pool = default_layers(subject, random[:2]), list(generator.permutation(random))[:200]
    result = tcav(subject.net, layers, sets_in("concepts"), pool, inputs, pool="mean", prepare=subject.prepare)
    frame = result.to_frame()
    for layer, own in [*frame.groupby("layer"), ("all", frame)]:
        print(f"{layer}: correlation {own.effect.corr(own.logit_shift):.3f} over {len(own)} findings")


def extraction():
    """For each class and on average: what becomes of right predictions with and without the top five concepts."""
    (layer,), table = default_layers(subject, random[:2], most=1, by_place=job == "fast"), []
    for name, images in classes.items():
        target = class_called(name, subject.class_names)
        result = ace(subject.net, layer, images[:30], random, target, mode=job, prepare=subject.prepare, seed=seed)
        scores = result.evaluate(images[30:], counts=[5])
        kept = {f"survive with only {order}": line[0] for order, line in scores["sufficient"].items()}
        broken = {f"break without {order}": 1 - line[0] for order, line in scores["destroying"].items()}
        table.append(kept | broken | {"stitched": scores["stitched"], "images": scores["right"]})
        print(name, {key: round(value, 2) for key, value in table[-1].items()}, flush=True)
        result.report(f"ace-{job}-{name}.html", name)
    print("mean", {key: round(float(np.mean([row[key] for row in table])), 2) for key in table[0]})


classes = sets_in("classes")
{"calibration": calibration, "agreement": agreement}.get(job, extraction)()
