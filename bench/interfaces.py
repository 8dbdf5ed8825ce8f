"""Times the public functions on a small and a large input, beside the obvious way to do each, and the start-up.

The kernels, Captum's interface, ACE and ConceptSHAP have benchmarks of their own.
Usage: python bench/interfaces.py
"""

import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import SGDClassifier
from sklearn.neural_network import MLPClassifier
from torch import nn
from torch.nn import functional

from excavate import Excavator, discover, load
from excavate.posthoc import completeness, discover_concepts, tcav
from excavate_cem import Capture, run_cem

warnings.simplefilter("ignore")


def seconds(call):
    """The best of as many runs as fit in a second."""
    times = []
    while sum(times) < 1 and len(times) < 5:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def show(name, ours, obvious=None):
    own, other = seconds(ours), obvious and seconds(obvious)
    print(f"  {name:22} {own:8.3f} s", f"{other:8.3f} s {other / own:6.1f}×" if other else "", flush=True)


def plain_tcav(net, concepts, pool, inputs):
    """With no significance test."""
    hidden, negatives = net[:2](inputs).detach().requires_grad_(), net[:2](pool).detach()
    gradients, scores = torch.autograd.grad(net[2:](hidden)[:, 0].sum(), hidden)[0].numpy(), []
    for examples in concepts.values():
        own = net[:2](examples).detach()
        for _ in range(20):
            x = torch.cat([own, negatives[torch.randperm(len(pool))[: len(own)]]])
            scores.append(
                (gradients @ SGDClassifier(alpha=0.01).fit(x, np.arange(len(x)) < len(own)).coef_[0] > 0).mean()
            )


@torch.no_grad()
def plain_completeness(x, head, y, vectors):
    losses = [functional.cross_entropy(head(z), y) for z in (0 * x, x @ torch.linalg.pinv(vectors) @ vectors, x)]
    return (losses[0] - losses[1]) / (losses[0] - losses[2])


def functions(rows, width):
    print(f"{rows:,} × {width}")
    random = np.random.default_rng(rows)
    values = random.integers(5, size=(rows, 2))
    codes = random.normal(size=(2, 5, width)) * 5 / width**0.5
    x = torch.tensor(codes[[0, 1], values].sum(1) + random.normal(size=(rows, width)), dtype=torch.float32)
    y, concepts, model = torch.tensor(values.sum(1)), torch.tensor(values > 2).float(), Excavator(progress=False)
    show("fit (an MLP alone)", lambda: model.fit(x, y, concepts), lambda: MLPClassifier(random_state=0).fit(x, y))
    with torch.no_grad():
        show("predict", lambda: model.predict(x), lambda: model.model_(x).task_logits.argmax(1))
    show("contributions", lambda: model.contributions(x))
    show("evaluate", lambda: model.evaluate(x, y, concepts, (values[:, :, None] == np.arange(5)).reshape(rows, -1)))
    output = run_cem(model.model_, x)
    show("discover", lambda: discover(output.embeddings[:, :2], concepts, y, output.latent))
    with tempfile.TemporaryDirectory() as folder:
        show("save, with the report", lambda: model.save(folder, overwrite=True))
        show("load", lambda: load(folder))
        np.savez(Path(folder, "t.npz"), x=x)
        show("excavate predict", lambda: python("-m", "excavate", "predict", folder, "--table", f"{folder}/t.npz"))
    show("review", lambda: model.review(drop=["discovered 1"]))

    net = nn.Sequential(nn.Linear(width, 256), nn.ReLU(), nn.Linear(256, 9))
    sets, pool, vectors = (
        {str(v): x[values[:, 0] == v][: rows // 20] for v in range(5)},
        x[rows // 2 :],
        torch.randn(8, 256),
    )
    with torch.no_grad():
        hidden, predicted = net[:2](x), net(x).argmax(1)
        show("Capture.activations", lambda: Capture(net, "1").activations(x), lambda: net[:2](x))
    show(
        "tcav",
        lambda: tcav(net, "1", sets, pool, x[: rows // 5], 0),
        lambda: plain_tcav(net, sets, pool, x[: rows // 5]),
    )
    arguments = hidden, net[2], predicted
    show("completeness", lambda: completeness(*arguments, vectors), lambda: plain_completeness(*arguments, vectors))
    show("  by refitting", lambda: completeness(*arguments, vectors, "refit"))
    show("discover_concepts", lambda: discover_concepts(*arguments, 8))
    show(
        "  by PCA",
        lambda: discover_concepts(*arguments, 8, method="pca"),
        lambda: plain_completeness(*arguments, torch.tensor(PCA(8).fit(hidden.numpy()).components_)),
    )


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout


print(f"{'':24}     ours    obvious")
for command in ([], ["tcav"], ["educe"]):
    show(" ".join([*command, "--help"]), lambda command=command: python("-m", "excavate", *command, "--help"))
clock = "import time, torch; start = time.perf_counter(); import excavate_kernels; print(time.perf_counter() - start)"
print(f"  excavate_kernels adds {float(python('-c', clock)):.3f} s to importing torch")
functions(700, 13)
functions(30_000, 200)
