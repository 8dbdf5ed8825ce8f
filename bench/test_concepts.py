"""ACE and ConceptSHAP against the plain way to write them with scikit-image, torch and scikit-learn."""

import itertools
import math
import time

import numpy as np
import pytest
import torch
from PIL import Image
from skimage.segmentation import slic
from sklearn.cluster import KMeans
from sklearn.linear_model import SGDClassifier
from torch import nn
from torch.nn import functional

from excavate.posthoc import ace, concept_shap
from excavate.posthoc.subject import load_subject
from test_tcav import DATA, ZEBRA, Clocked

IMAGES = 20
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def plain_patches(image):
    kept = []
    for count in (15, 50, 80):
        labels, earlier = slic(image, count, compactness=20, sigma=1), list(kept)
        for label in np.unique(labels):
            mask = labels == label
            if mask.mean() > 0.001 and all((mask & other).sum() <= 0.5 * (mask | other).sum() for other in earlier):
                kept.append(mask)
    for mask in kept:
        rows, columns = np.nonzero(mask)
        crop = np.where(mask[..., None], image, 117 / 255)[
            rows.min() : rows.max() + 1, columns.min() : columns.max() + 1
        ]
        yield np.asarray(
            Image.fromarray((255 * crop).astype(np.uint8)).resize(image.shape[:2], Image.BICUBIC)
        ) / np.float32(255)


def plain_ace(net, images, random):
    """The same steps and sizes as ours: 25 clusters of 40, 200 random patches, 20 CAVs each."""
    seen = []
    hook = net.net.layer4.register_forward_hook(lambda _, __, output: seen.append(output))

    def run(pictures):
        return net(torch.from_numpy((np.stack(pictures) - MEAN) / STD).permute(0, 3, 1, 2))

    def embed(patches):
        with torch.no_grad():
            for start in range(0, len(patches), 8):
                run(patches[start : start + 8])
                yield seen.pop().mean((2, 3)).numpy()

    def pictures(x):
        return (x.permute(0, 2, 3, 1).numpy() * STD + MEAN).clip(0, 1)

    generator = np.random.default_rng(0)
    vectors = np.concatenate([part for image in pictures(images) for part in embed(list(plain_patches(image)))])
    others = [patch for image in pictures(random) for patch in plain_patches(image)]
    others = np.concatenate(list(embed([others[i] for i in generator.permutation(len(others))[:200]])))
    gradients = torch.autograd.grad(run(pictures(images))[:, ZEBRA].sum(), seen.pop())[0].sum((2, 3)).numpy()
    hook.remove()
    fit, scores = KMeans(25, n_init=3, random_state=0).fit(vectors), []
    for cluster, centre in enumerate(fit.cluster_centers_):
        own = vectors[fit.labels_ == cluster]
        own = own[np.linalg.norm(own - centre, axis=1).argsort()[:40]]
        for _ in range(20):
            x = np.concatenate([own, generator.permutation(others)[: len(own)]])
            cav = SGDClassifier(alpha=0.01).fit(x, np.arange(len(x)) < len(own)).coef_[0]
            scores.append((gradients @ cav > 0).mean())
    return scores


@pytest.mark.skipif(not DATA.is_dir(), reason="set EXCAVATE_DATA to a folder that holds tcav/")
def test_ace(benchmark):
    subject = load_subject("resnet18.a1_in1k", device="cpu")
    images, random = (subject.prepare(sorted((DATA / part).iterdir())[:IMAGES]) for part in ("classes/zebra", "random"))

    def timed(title, run):
        net, start = Clocked(subject.net), time.perf_counter()
        run(net)
        total = time.perf_counter() - start
        print(f"\n{title}: {total:.1f} s, of which {total - net.seconds:.1f} s outside the forward passes", end="")

    benchmark.pedantic(timed, ("ours", lambda net: ace(net, "net.layer4", images, random, ZEBRA)), rounds=1)
    timed("ours, fast", lambda net: ace(net, "net.layer4", images, random, ZEBRA, mode="fast"))
    timed("plain", lambda net: plain_ace(net, images, random))


@torch.no_grad()
def plain_shap(features, head, y, vectors):
    def loss(members):
        basis = vectors[list(members)]
        projected = features @ basis.T @ torch.linalg.inv(basis @ basis.T) @ basis if members else 0 * features
        return float(functional.cross_entropy(head(projected), y))

    M = len(vectors)
    losses = {members: loss(members) for size in range(M + 1) for members in itertools.combinations(range(M), size)}
    values = np.zeros(M)
    for members, own in losses.items():
        for j in set(range(M)) - set(members):
            values[j] += (own - losses[tuple(sorted((*members, j)))]) / (M * math.comb(M - 1, len(members)))
    return values / (losses[()] - float(functional.cross_entropy(head(features), y)))


@pytest.mark.parametrize(("rows", "width", "hidden"), [(200, 64, 0), (2000, 512, 0), (2000, 512, 128)])
def test_concept_shap(benchmark, rows, width, hidden):
    torch.manual_seed(0)
    head = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 10)) if hidden else nn.Linear(width, 10)
    features, vectors = 5 * torch.randn(rows, width), torch.randn(12, width)
    arguments, seconds, values = (features, head, head(features).argmax(1), vectors), [], []
    for run in (lambda: benchmark.pedantic(concept_shap, arguments, rounds=1).values, lambda: plain_shap(*arguments)):
        start = time.perf_counter()
        values.append(run())
        seconds.append(time.perf_counter() - start)
    np.testing.assert_allclose(*values, atol=1e-4)
    print(f"\n{rows} × {width}, hidden {hidden}: ours {seconds[0]:.2f} s, {seconds[1] / seconds[0]:.1f} times the loop")
