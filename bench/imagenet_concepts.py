"""ACE's evaluations, and TCAV's false-positive rate, on ResNet-18 and a folder with classes/ and random/.

Usage: python bench/imagenet_concepts.py FOLDER segments|fast|calibration [SEED]
"""

import sys
from pathlib import Path

import numpy as np
import torch

from excavate.posthoc import ace, tcav
from excavate.posthoc.subject import class_called, load_subject

folder, job, seed = Path(sys.argv[1]), sys.argv[2], int((sys.argv[3:] or [0])[0])
subject, generator = load_subject("resnet18.a1_in1k"), np.random.default_rng(seed)
random = sorted((folder / "random").iterdir())
classes = {own: list(generator.permutation(sorted(own.iterdir()))) for own in sorted((folder / "classes").iterdir())}

if job == "calibration":
    pool = subject.prepare(random)
    concepts = {f"random {i}": torch.utils.data.Subset(pool, generator.permutation(len(pool))[:30]) for i in range(400)}
    zebras, layers = subject.prepare(classes[folder / "classes" / "zebra"][:30]), ["layer2", "layer3", "layer4"]
    for test in ("permutation", "t-test"):
        frame = tcav(subject.net, layers, concepts, pool, zebras, 340, test=test, pool="mean", seed=seed).to_frame()
        print(
            test, (frame.p_value <= 0.05).groupby(frame.layer).mean().to_dict(), "corrected:", frame.significant.sum()
        )
    sys.exit()

for own, images in classes.items():
    target = class_called(own.name, subject.class_names)
    result = ace(subject.net, "layer4", images[:30], random, target, mode=job, prepare=subject.prepare, seed=seed)
    scores = result.evaluate(images[30:], counts=[5])
    print(
        f"{own.name:18} {scores['right']} right; of those, still right",
        *(
            f"{measure} {order} {line[0]:.2f};"
            for measure in ("sufficient", "destroying")
            for order, line in scores[measure].items()
        ),
        f"stitched {scores['stitched']:.2f}",
        flush=True,
    )
    result.report(f"ace-{job}-{own.name}.html", own.name)
