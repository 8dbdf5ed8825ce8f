"""Audit, fix, audit: digits with a mark that gives the label away in 95 % of the training images.

Usage: python examples/shortcut.py FOLDER_WITH_MNIST [SEED]
"""

import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from excavate.data.mnist import read_mnist
from excavate.posthoc import audit
from excavate_cem import Batches, Schedule, fit_with_concepts, train

SCHEDULE = Schedule(epochs=4, batch_size=128, learning_rate=3e-3, one_cycle=True)


def marked(images, labels):
    """A small square on the top edge, further right for a larger label."""
    images = images.clone()
    for column in (0, 1):
        images[torch.arange(len(images)), :, :2, 2 * labels + 4 + column] = 1
    return images


def network(seed):
    torch.manual_seed(seed)
    convolutions = nn.Conv2d(1, 16, 5, 2, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10))


def plainly_trained(x, y, seed):
    net, batches = network(seed), Batches([x, y], SCHEDULE.batch_size, x.device, shuffle=True)
    train(net, batches, lambda net, x, y: functional.cross_entropy(net(x), y), SCHEDULE)
    return net


def main(data, seed=0, rows=20_000):
    (x, y), (test_x, test_y) = (
        (torch.tensor(images[:rows, None]) / 255, torch.tensor(digits[:rows]).long())
        for images, digits in (read_mnist(data, part) for part in ("train", "t10k"))
    )
    has_mark = torch.rand(len(x), generator=torch.Generator().manual_seed(seed)) < 0.95
    planted = marked(x, y).where(has_mark[:, None, None, None], x)
    results = {}

    def check(title, net):
        """Does the mark of a 7, put on any digit, matter for the class 7?"""
        library = {"mark": marked(test_x[:300], torch.full((300,), 7))}
        sevens = {7: test_x[test_y == 7][:200]}
        (verdict,) = audit(net, "5", library, test_x[300:1300], sevens, expect="the mark matters for nothing").verdicts
        accuracy = float((net(test_x).argmax(1) == test_y).float().mean())
        results[title] = accuracy, verdict.evidence.effect, verdict.outcome
        print(f"{title:24} mark-free accuracy {accuracy:.3f}, effect {verdict.evidence.effect:+.2f}: {verdict.outcome}")

    check("trained with no marks", plainly_trained(x, y, seed))
    start, net = time.perf_counter(), plainly_trained(planted, y, seed)
    plain_seconds = time.perf_counter() - start
    check("trained with marks", net)

    start, net = time.perf_counter(), network(seed)
    fit_with_concepts(net, planted, y, has_mark, SCHEDULE, suppress={"3": 0})
    print(f"Training with the head took {(time.perf_counter() - start) / plain_seconds:.2f} times as long.")
    check("with the mark suppressed", net)
    return results


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
