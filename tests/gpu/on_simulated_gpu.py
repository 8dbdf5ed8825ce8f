"""Run in a process of its own: uses a simulated GPU as a user would, and writes what happened as JSON."""

import json
import sys
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from simulated_cuda import simulated_cuda

random = np.random.default_rng(0)
values = random.integers(4, size=(1200, 2))
bank = (values[:, :, None] == np.arange(4)).reshape(-1, 8)
table = (bank @ random.normal(size=(8, 24)) + 0.4 * random.normal(size=(1200, 24))).astype(np.float32)
y = values.sum(1)


def excavation(ledger, folder):
    import excavate

    model = excavate.Excavator(progress=False, epochs=8, max_levels=1).fit(table, y, values > 1)
    metrics = model.evaluate(table, y, bank=bank)
    model.save(folder)
    predictions = model.predict(table)
    return {
        "device": str(model.device),
        "backend": model.backend_name,
        "recovered": metrics["bank_recovered"],
        "accuracy": (predictions == y).mean(),
        "same on the CPU": (excavate.load(folder, device="cpu").predict(table) == predictions).mean(),
        "launches": sum(ledger.stages.values(), Counter())["triton"],
    }


def with_little_memory():
    """The labels of a graded split, which is found in the inputs, whether or not those fit on the GPU."""
    from unittest.mock import patch

    from excavate import Excavator

    x, concept = random.normal(size=(2500, 10)), random.integers(2, size=2500)
    classes = np.digitize(x[:, 1] * concept + 0.4 * x[:, 2] + 0.5 * random.normal(size=2500), [-0.5, 0.5])
    x[:, 0] += 6 * concept
    rows, found = np.r_[:2500, :100], []
    for free in (80 << 30, 1000):
        with patch.object(torch.cuda, "mem_get_info", lambda _, free=free: (free, free)):
            model = Excavator(progress=False, epochs=2, max_clusters=2)
            found.append(model.fit(x[rows], classes[rows], concept[rows], groups=rows // 2).labels_)
    return {"concepts": found[0].shape[1], "same": np.array_equal(*found, equal_nan=True)}


def accel_by_type():
    import pandas as pd
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    from excavate.dropin import accel

    served = {}
    for name, rows in {
        "float32": table,
        "float32 frame": pd.DataFrame(table),
        "float64": table.astype(float),
        "integers": values,
        "list": table.tolist(),
    }.items():
        with accel(summary=False) as tally:
            silhouette_score(X=rows, labels=KMeans(3).fit(rows).predict(rows))
        served[name] = sorted({device for _, device in tally.calls})
    return served


def handed_to_scikit_learn():
    from excavate_kernels import KMeans

    x = torch.from_numpy(table).cuda()
    expected = KMeans(3, init=x[:3]).fit(x)
    found = []
    for options in ({"init": x[:3], "verbose": 1}, {"init": lambda *_, random_state: x[:3], "n_init": 1}):
        model = KMeans(3, **options).fit(x, sample_weight=torch.ones(len(x), device="cuda"))
        found.append(
            model.init is options["init"]
            and model.cluster_centers_.is_cuda
            and torch.equal(model.labels_, expected.labels_)
            and torch.equal(model.predict(x), expected.labels_)
        )
    return found


def distributed_job():
    """The group is started as torch's own tutorials start it, which on a machine with GPUs gives NCCL alone."""
    from unittest.mock import patch

    from excavate import Excavator
    from excavate_kernels.shards import Shards

    seen = SimpleNamespace(current=[], sent_from_gpu=[])
    group = {
        "is_initialized": lambda: True,
        "get_rank": lambda: 0,
        "get_world_size": lambda: 2,
        "get_backend": lambda: "undefined",
        "get_backend_config": lambda: "cuda:nccl",
        "all_reduce": lambda tensor: seen.sent_from_gpu.append(tensor.is_cuda),
        "broadcast": lambda tensor, source: seen.sent_from_gpu.append(tensor.is_cuda),
    }
    with (
        patch.multiple(torch.distributed, **group),
        patch.object(torch.cuda, "set_device", lambda device: seen.current.append(str(device))),
    ):
        Excavator(distributed=True)
        Shards.of_world().gathered(torch.ones(3))
    return vars(seen)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with simulated_cuda() as counts:
        report = {
            "excavation": excavation(counts, out / "run"),
            "little memory": with_little_memory(),
            "accel": accel_by_type(),
            "handed to scikit-learn": handed_to_scikit_learn(),
            "distributed": distributed_job(),
        }
    (out / "report.json").write_text(json.dumps(report))
