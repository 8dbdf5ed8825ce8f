"""The table and the plot of each peer's time over ours."""

import time
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import sklearn
import torch

from excavate_kernels import backend_status


@dataclass
class Timing:
    operation: str
    case: str
    contender: str
    seconds: float
    result: Any
    flops: float = 0  # that the job needs
    traffic: float = 0  # bytes that it must read and write
    inertia: float | None = None


@dataclass
class Peak:
    flops: float
    traffic: float


def _fastest(call):
    times = []
    for _ in range(8):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_peak():
    """The better of two BLAS libraries on a large float32 product, and the speed of reading 1 GB."""
    square, long = torch.rand(3072, 3072), torch.ones(1 << 28)
    other = square.clone()
    product = min(_fastest(lambda: square @ other), _fastest(lambda: square.numpy() @ other.numpy()))
    return Peak(2 * len(square) ** 3 / product, long.nbytes / _fastest(long.sum))


def _duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _versus(peer, ours):
    text = f"{peer.seconds / ours.seconds:.1f}×"
    return text if peer.inertia is None else f"{text} ({ours.inertia / peer.inertia - 1:+.2%})"


def _share(ours, peak):
    shares = {"compute": ours.flops / peak.flops, "memory": ours.traffic / peak.traffic}
    limit = max(shares, key=shares.get)
    return f"{shares[limit] / ours.seconds:.0%} of {limit}" if shares[limit] else ""


def _table(operation, cases, peak):
    peers = list(dict.fromkeys(name for timings in cases.values() for name in timings if name != "ours"))
    rows = [["case", "ours", *peers, "share of peak"], ["---"] * (len(peers) + 3)]
    for case, timings in cases.items():
        ours = timings["ours"]
        versus = [_versus(timings[name], ours) if name in timings else "" for name in peers]
        rows.append([case, _duration(ours.seconds), *versus, _share(ours, peak)])
    if not any(row[-1] for row in rows[2:]):
        rows = [row[:-1] for row in rows]
    return "\n".join([f"### {operation}", "", *(f"| {' | '.join(row)} |" for row in rows)])


def _plot(operations, path):
    from matplotlib.figure import Figure

    heights = [len(cases) + 2 for cases in operations.values()]
    figure = Figure((9, 0.22 * sum(heights) + 1), layout="constrained")
    grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (operation, cases) in zip(grid, operations.items(), strict=True):
        dots = defaultdict(list)
        for row, timings in enumerate(cases.values()):
            for name in sorted(timings.keys() - {"ours"}):
                dots[name].append((timings[name].seconds / timings["ours"].seconds, row))
        for name, ratios in dots.items():
            axes.scatter(*np.transpose(ratios), label=name)
        axes.axvline(1, color="black", linewidth=1)
        axes.axvline(2, color="grey", linewidth=1, linestyle=":")
        axes.set(xscale="log", title=operation, ylim=(len(cases), -1))
        axes.set_yticks(range(len(cases)), list(cases), fontsize=8)
        axes.xaxis.set_major_formatter("{x:g}×")
        if dots:
            axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    grid[-1].set_xlabel("the peer's time over ours")
    figure.savefig(path, dpi=110)


def write_results(timings, peak, folder):
    timed = {(each.operation, each.case) for each in timings if each.contender == "ours"}
    operations = defaultdict(lambda: defaultdict(dict))
    for each in timings:
        if (each.operation, each.case) in timed:
            operations[each.operation][each.case][each.contender] = each
    heading = (
        f"{backend_status()['native'].reason}; {torch.get_num_threads()} threads; torch {torch.__version__}; "
        f"scikit-learn {sklearn.__version__}. Measured peak: {peak.flops / 1e9:.0f} GFLOP/s, "
        f"{peak.traffic / 1e9:.0f} GB/s.\nEach ratio is the peer's median time over ours. "
        "In brackets: our inertia against the peer's (lower is better)."
    )
    text = "\n\n".join([heading, *(_table(operation, cases, peak) for operation, cases in operations.items())])
    folder.mkdir(exist_ok=True)
    (folder / "ratios.md").write_text(text + "\n", encoding="utf-8")
    if operations:
        _plot(operations, folder / "ratios.png")
    return text
