"""How much of the hidden structure the default method recovers on variants of the digit tasks.

Usage: python bench/digit_variants.py digits-add|mnist-add SEED [VARIANT ...]
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from excavate import Excavator
from excavate.data.digits import mnist_pools, small_digit_pools
from excavate.data.tasks import data_folder


@dataclass(frozen=True)
class Variant:
    digits: Sequence[int] = range(7)
    places: int = 2
    provided: Callable = lambda d: d > 3
    rule: Callable = lambda d: d.sum(1)
    marks: Sequence[tuple[float, int]] = ()  # corner marks: how common each is, and what it adds to the label
    layout: Callable = lambda x: x
    copied: float = 0.0  # share of the examples whose places all show the first digit's image
    wrong_labels: float = 0.0  # share of the training labels that are drawn at random


VARIANTS = {
    "ten-digits": Variant(range(10), provided=lambda d: d > 4),
    "digits-3-to-9": Variant(range(3, 10), provided=lambda d: d > 5),
    "three-places": Variant(range(6), places=3, provided=lambda d: d > 2),
    "parity-provided": Variant(range(8), provided=lambda d: d % 2 == 0),
    "overlapping-provided": Variant(provided=lambda d: np.hstack([d > 3, d % 2 == 0])),
    "one-provided": Variant(provided=lambda d: d[:, :1] > 3),
    "product": Variant(rule=lambda d: d.prod(1)),
    "difference": Variant(rule=lambda d: abs(d[:, 0] - d[:, 1])),
    "sum-mod-7": Variant(rule=lambda d: d.sum(1) % 7),
    "maximum": Variant(rule=lambda d: d.max(1)),
    "mark": Variant(marks=[(0.5, 1)]),
    "rare-mark": Variant(marks=[(0.1, 13)]),
    "two-marks": Variant(range(5), provided=lambda d: d > 2, marks=[(0.4, 1), (0.3, 2)]),
    "side-by-side": Variant(layout=lambda x: np.concatenate([x[:, :1], x[:, 1:]], 3)),
    "flattened": Variant(layout=lambda x: x.reshape(len(x), -1)),
    "correlated": Variant(copied=0.3),
    "wrong-labels": Variant(wrong_labels=0.15),
}


def draw(variant, pool, random):
    x, values = pool.draw(variant.digits, variant.places, random)
    copies = random.random(len(x)) < variant.copied
    x[copies], values[copies] = x[copies, :1], values[copies, :1]
    y, bank = variant.rule(values), (values[:, :, None] == variant.digits).reshape(len(x), -1)
    side = x.shape[-1] // 8
    for corner, (share, effect) in zip((slice(side), slice(-side, None)), variant.marks, strict=False):
        marked = random.random(len(x)) < share
        x[marked, :, : 2 * side, corner] = 1
        y, bank = y + effect * marked, np.column_stack([bank, marked])
    return variant.layout(x), y, variant.provided(values), bank


def run(variant, task, seed):
    random = np.random.default_rng(seed)
    train, _, test = {"digits-add": small_digit_pools, "mnist-add": mnist_pools}[task](data_folder(), random)
    x, y, concepts, bank = draw(variant, train, random)
    y = np.where(random.random(len(y)) < variant.wrong_labels, random.permutation(y), y)
    model = Excavator(seed=seed, progress=False).fit(x, y, concepts)
    return model.evaluate(*draw(variant, test, random), train_bank=bank)


if __name__ == "__main__":
    task, seed, *names = sys.argv[1:]
    for name in names or VARIANTS:
        metrics = run(VARIANTS[name], task, int(seed))
        accuracy = metrics["task_accuracy"]
        print(
            f"{name:22} {metrics['bank_recovered']} of {metrics['bank_size']} in {len(metrics['discovered'])}, "
            f"accuracy {accuracy['initial']:.3f} → {accuracy['final']:.3f} → {accuracy['intervened_discovered']:.3f}, "
            f"{metrics['seconds']:.0f} s",
            flush=True,
        )
