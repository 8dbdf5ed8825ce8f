"""Checks every back end that this machine has against the reference, and times it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import excavate_kernels as kernels
from excavate_kernels.gpus import gpu_problem

from ..data.tasks import load_task
from .excavator import Excavator

# Awkward sizes, so that partly filled tiles are checked too. At 24 features, 12 centres keep bounds.
_SHAPES = ((3001, 6, 3), (2050, 24, 12), (1027, 131, 37))
_FEWEST_RECOVERED = 12  # of digits-add's 14, in a run that is a fraction of the usual length


@dataclass(frozen=True)
class Finding:
    backend: str
    check: str
    passed: bool
    detail: str
    seconds: float | None = None


def _blobs(N: int, D: int, K: int) -> tuple[Tensor, Tensor]:
    """Points away from zero and their blobs. Whole numbers, so that distances tie alike everywhere."""
    random = torch.Generator().manual_seed(N)
    blob = torch.arange(N) % K
    return (
        30 * torch.randn(K, D, generator=random)[blob] + 8 * torch.randn(N, D, generator=random) + 500
    ).round(), blob


def _labels(x: Tensor) -> Tensor:
    return (x % 3).where(x % 3 < 2, torch.nan)


def _kmeans(x: Tensor, blob: Tensor, K: int) -> Tensor:
    return kernels.KMeans(K, init=x[:K]).fit(x).cluster_centers_ / 500


def _restarts(x: Tensor, blob: Tensor, K: int) -> Tensor:
    return torch.tensor(kernels.KMeans(K, n_init=10, random_state=0).fit(x).inertia_).log()


def _sweep(x: Tensor, blob: Tensor, K: int) -> Tensor:
    sweeps = kernels.kmeans_sweep([x, x[: len(x) * 2 // 3]], [K - 1, K], n_init=10, silhouette_rows=None)
    return torch.stack([sweep.silhouette for sweep in sweeps])


# Each operation, and the largest difference from the float64 reference that it may show. A seeding
# can turn on rounding and end in another optimum, so the two that draw seeds get more room.
_OPERATIONS: dict[str, tuple[Callable[[Tensor, Tensor, int], Tensor], float]] = {
    "K-Means from given centres": (_kmeans, 1e-5),
    "K-Means with 10 restarts": (_restarts, 0.2),
    "silhouette": (lambda x, blob, K: kernels.silhouette_samples(x, blob), 1e-4),
    "sweep": (_sweep, 0.05),
    "ranking": (lambda x, blob, K: kernels.rank_by_distance(x, x[:K]), 0),
    "agreement": (lambda x, blob, K: kernels.agreement_matrix(_labels(x), _labels(x[:, :K] + 1)), 1e-6),
}


def _timed(call: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    start = time.perf_counter()
    result = call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return result, time.perf_counter() - start


def _compare(name: str, device: torch.device) -> tuple[bool, str, float]:
    operation, tolerance = _OPERATIONS[name]
    gaps, seconds = [], 0.0
    for N, D, K in _SHAPES:
        x, blob = _blobs(N, D, K)
        with kernels.use_backend("torch"):
            expected = operation(x.double(), blob, K)
        call = partial(operation, x.to(device), blob.to(device), K)
        gaps.append((call().cpu() - expected).abs().amax().double())  # the first call also compiles
        seconds += _timed(call, device)[1]
    gap = float(torch.stack(gaps).amax())
    return gap <= tolerance, f"differs by {gap:.1g} (limit {tolerance:g})", seconds


def _outliers(device: torch.device) -> tuple[bool, str, float]:
    """Labels, score and silhouettes against float64 differences, with one far cell and with two far groups."""
    x, blob = _blobs(1200, 24, 6)
    far_cell, far_group = x.clone(), x + 1e6 * (blob[:, None] % 2)
    far_cell[-1, 0] = 1e12
    wrong, gap, seconds = 0, 0.0, 0.0
    for rows in (far_cell.to(device), far_group.to(device)):
        model = kernels.KMeans(9, tol=0, random_state=0)
        seconds += _timed(partial(model.fit, rows), device)[1]
        exact = rows.cpu().double()
        distances, nearest = (exact[:, None] - model.cluster_centers_.cpu()).square().sum(2).min(1)
        with kernels.use_backend("torch"):
            expected = kernels.silhouette_samples(exact, nearest)
        silhouettes = kernels.silhouette_samples(rows, nearest).cpu()
        wrong += int(((model.labels_.cpu() != nearest) | (model.predict(rows).cpu() != nearest)).sum())
        gap = max(gap, abs(model.score(rows) / float(distances.sum()) + 1), float((silhouettes - expected).abs().max()))
    return wrong == 0 and gap <= 1e-4, f"{wrong} wrong labels; differs by {gap:.1g} (limit 0.0001)", seconds


def _slow_convergence(device: torch.device) -> tuple[bool, str, float]:
    """Pixels with no clusters, from a poor start. A back end that misreads the tolerance stops far too early."""
    x = torch.randint(256, (4000, 3), generator=torch.Generator().manual_seed(0)).float()
    start = x[:16] / 8
    with kernels.use_backend("torch"):
        expected = kernels.KMeans(16, init=start).fit(x.double())
    model, seconds = _timed(lambda: kernels.KMeans(16, init=start).fit(x.to(device)), device)
    extra = model.inertia_ / expected.inertia_ - 1
    detail = f"{model.n_iter_} steps for {expected.n_iter_}; inertia differs by {extra:.1g} (limit 0.01)"
    return abs(extra) <= 0.01, detail, seconds


def _million_rows(device: torch.device) -> tuple[bool, str, float]:
    x, blob = (each.to(device) for each in _blobs(1_000_000, 16, 8))
    sampled = kernels.silhouette_score(x[:20_000], blob[:20_000])
    score, seconds = _timed(lambda: kernels.silhouette_score(x, blob), device)
    return abs(score - sampled) < 0.005, f"{score:.4f}, and {sampled:.4f} on a sample", seconds


def _excavate(device: torch.device, compile: bool = False) -> tuple[bool, str, float]:
    task = load_task("digits-add")
    train, test = task.train, task.test
    model = Excavator(device=device, compile=compile, progress=False, epochs=4, max_levels=1)
    seconds = _timed(lambda: model.fit(train.x, train.y, train.concepts), device)[1]
    metrics = model.evaluate(test.x, test.y, test.concepts, test.bank, train_bank=train.bank)
    recovered = metrics["bank_recovered"]
    return recovered >= _FEWEST_RECOVERED, f"{recovered} of {metrics['bank_size']} concepts", seconds


def check_backend(backend: str) -> Iterator[Finding]:
    """Run each check on ``backend``. One that raises is a failure, and the rest still run."""
    on_gpu = backend != "native" and gpu_problem(0) is None
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    checks: dict[str, Callable[[torch.device], tuple[bool, str, float]]]
    checks = {name: partial(_compare, name) for name in _OPERATIONS}
    checks["outliers"] = _outliers
    checks["K-Means on pixels"] = _slow_convergence
    checks["excavation"] = _excavate
    if on_gpu and backend != "torch":
        checks["silhouette of 1,000,000 × 16"] = partial(_million_rows)
    if on_gpu and backend == "triton":
        checks["excavation, compiled"] = partial(_excavate, compile=True)
    for name, check in checks.items():
        try:
            with kernels.use_backend(backend):
                outcome = check(device)
        except Exception as error:
            yield Finding(backend, name, False, f"{type(error).__name__}: {error}")
        else:
            yield Finding(backend, name, *outcome)
