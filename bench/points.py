"""The point sets that the benchmarks run on."""

import os
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch

RESULTS = Path(__file__).parent / "results"


class Case(NamedTuple):
    source: str  # blobs, cem, resnet or resnet-map
    N: int
    D: int
    K: int

    def __str__(self):
        return f"{self.source} {self.N}x{self.D} K={self.K}"


def _stored(name, make):
    path = RESULTS / f"{name}.npy"
    if not path.exists():
        RESULTS.mkdir(exist_ok=True)
        np.save(path, make())
    return np.load(path)


def _cem_embeddings():
    """One concept's embeddings, in a CEM trained on digits-add with the provided concepts alone."""
    from excavate import Excavator
    from excavate.data.digits import small_digit_pools
    from excavate.data.tasks import load_task
    from excavate_cem import run_cem

    train = load_task("digits-add").train
    model = Excavator(max_concepts=0, device="cpu", progress=False).fit(train.x, train.y, train.concepts)
    random = np.random.default_rng(1)
    pool = small_digit_pools(None, random)[0]
    x = np.concatenate([pool.draw(range(7), 2, random)[0] for _ in range(20)])
    return run_cem(model.model_, torch.from_numpy(x)).embeddings[:, 0].numpy()


def _resnet_maps():
    """ResNet-18's last feature map for 1,000 bird photographs, ``[images, 49, 512]``."""
    timm = pytest.importorskip("timm")
    from PIL import Image

    photos = sorted(Path(os.environ.get("EXCAVATE_DATA", "data"), "CUB_200_2011", "images").glob("*/*.jpg"))[:1000]
    if len(photos) < 1000:
        pytest.skip("set EXCAVATE_DATA to a folder that holds CUB_200_2011")
    net = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    maps = []
    with torch.no_grad():
        for first in range(0, len(photos), 50):
            batch = torch.stack([prepare(Image.open(path).convert("RGB")) for path in photos[first : first + 50]])
            maps.append(net.forward_features(batch).flatten(2).mT)
    return torch.cat(maps).numpy()


@cache
def _real(source):
    if source == "cem":
        return _stored("cem", _cem_embeddings)
    maps = _stored("resnet", _resnet_maps)
    return maps.mean(1) if source == "resnet" else maps.reshape(-1, maps.shape[-1])


@lru_cache(1)
def points(case, seed=0):
    """float32 ``[N, D]``. Blobs are K unit Gaussians whose centres are about 8 apart, at any D."""
    random = np.random.default_rng(seed)
    if case.source != "blobs":
        rows = _real(case.source)
        assert rows.shape[1] == case.D
        return np.ascontiguousarray(rows[random.choice(len(rows), case.N, replace=False)])
    centres = random.standard_normal((case.K, case.D), np.float32) * np.float32(8 / np.sqrt(2 * case.D))
    x = random.standard_normal((case.N, case.D), np.float32)
    x += centres[random.integers(case.K, size=case.N)]
    return x


def centres_of(case):
    return points(case)[np.random.default_rng(1).choice(case.N, case.K, replace=False)]


def labels_of(case):
    return torch.cdist(torch.from_numpy(points(case)), torch.from_numpy(centres_of(case))).argmin(1).numpy()
