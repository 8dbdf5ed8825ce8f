"""The synthetic task of Yeh et al. (2020), at 50 × 50 pixels: 15 shapes, of which 5 decide the 15 labels.

Usage: python bench/shapes.py SEED [SEED ...]
"""

import sys

import torch
from torch import nn
from torch.nn import functional

from excavate.posthoc import completeness, concept_shap, discover_concepts
from excavate_cem import Batches, Schedule, train

GRID, CELL, SHAPES, RELEVANT = 5, 10, 15, 5


def glyphs():
    v, u = torch.meshgrid(torch.arange(-3, 4), torch.arange(-3, 4), indexing="ij")
    a, b, r = u.abs(), v.abs(), u**2 + v**2
    return torch.stack([
        r <= 10, (a == 0) | (b == 0), a == b, a.maximum(b) == 3, 2 * a <= v + 3,
        a + b <= 3, 2 * a <= 3 - v, a + b == 3, b <= 1, a <= 1,
        (v == -3) | (a == 0), (u == -3) | (v == 3), 2 * b <= u + 3, (a == 3) | (b == 0), a.maximum(b) <= 1,
    ]).float()  # fmt: skip


def draw(n):
    """Each shape is there half of the time, in one of 7 colours, in a free cell."""
    present = torch.rand(n, SHAPES) < 0.5
    colours = (torch.randint(1, 8, (n, SHAPES, 1)) >> torch.arange(3) & 1) * present[..., None]
    cells = torch.zeros(n, GRID**2, 3, CELL, CELL)
    places = torch.rand(n, GRID**2).argsort(1)[:, :SHAPES]
    cells[torch.arange(n)[:, None], places, :, 1:8, 1:8] = colours[..., None, None] * glyphs()[:, None]
    x = cells.view(n, GRID, GRID, 3, CELL, CELL).permute(0, 3, 1, 4, 2, 5).reshape(n, 3, GRID * CELL, -1)
    a, b, c, d, e = present.T[:RELEVANT]
    y = [
        ~(a & c) | d, b | c & d, d & e | b & c, a ^ b, b | e, ~(a | d | e), (b & c) ^ e, a & e | b,
        c, (a | b) ^ d, ~(c | e), a | d | e, b ^ c, ~(a & e | d), d ^ e,
    ]  # fmt: skip
    return x.contiguous(memory_format=torch.channels_last), torch.stack(y, 1).float(), present[:, :RELEVANT]


def trained(x, y, epochs=4):
    """As in the paper, the concepts live on a 4 × 4 map, whose positions do not line up with the 5 × 5 cells."""

    def block(inputs, outputs, kernel, stride, pool):
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
        return convolution, *[nn.MaxPool2d(pool)] * (pool > 1), nn.BatchNorm2d(outputs), nn.ReLU()

    body = nn.Sequential(*block(3, 16, 5, 2, 1), *block(16, 32, 3, 1, 2), *block(32, 64, 3, 1, 3))
    body.to(memory_format=torch.channels_last)
    head = nn.Sequential(nn.Flatten(), nn.Linear(64 * 4**2, 200), nn.ReLU(), nn.Linear(200, SHAPES))
    batches = Batches([x, y], 64, x.device, shuffle=True)
    schedule = Schedule(epochs, 64, 4e-3, weight_decay=0.1, one_cycle=True)
    train(
        nn.Sequential(body, head),
        batches,
        lambda net, x, y: functional.binary_cross_entropy_with_logits(net(x), y),
        schedule,
    )
    return body, head


def alignments(features, vectors, present):
    """For each shape, the best held-out accuracy of any concept's spatial maximum, thresholded on 1,000 images."""
    scores = torch.einsum("ndhw,md->nmhw", features, vectors).amax((2, 3))
    right = (scores[:, None] > scores[:1000:4])[..., None] == present[:, None, None]  # [N, thresholds, M, shapes]
    best = right[:1000].sum(0).argmax(0, keepdim=True)
    return right[1000:].float().mean(0).gather(0, best)[0].amax(0)


if __name__ == "__main__":
    for seed in map(int, sys.argv[1:]):
        torch.manual_seed(seed)
        (x, y, _), (test_x, test_y, present) = draw(24_000), draw(3000)
        body, head = trained(x, y)
        with torch.no_grad():
            features, test = (torch.cat([body(part) for part in each.split(500)]) for each in (x[:8000], test_x))
        for method in ("completeness", "pca", "kmeans"):
            vectors = discover_concepts(features, head, y[:8000], RELEVANT, method=method, seed=seed).vectors
            each, score = alignments(test, vectors, present), completeness(test, head, test_y, vectors)
            refit = completeness(test, head, test_y, vectors, "refit").score
            print(
                f"seed {seed}, {method:12}: {int((each > 0.9).sum())} shapes found, alignment {each.mean():.3f}, "
                f"completeness {score.score:.3f} (refit {refit:.3f}), "
                f"model accuracy {score.model_accuracy:.3f}, ConceptSHAP",
                *(f"{value:.2f}" for value in concept_shap(test, head, test_y, vectors).values),
                flush=True,
            )
