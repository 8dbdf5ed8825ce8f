import pytest
import torch

from excavate_kernels import rank_by_distance
from points import Case, centres_of, points

CONTENDERS = {
    "ours": rank_by_distance,
    "cdist and argsort": lambda x, centres: torch.cdist(centres, x).argsort(dim=1, stable=True),
}
CASES = [
    Case("blobs", 500, 6, 2),
    Case("cem", 500, 16, 25),
    Case("cem", 5_000, 16, 2),
    Case("blobs", 5_003, 31, 256),
    Case("cem", 100_000, 16, 25),
    Case("blobs", 1_000_000, 6, 2),
    Case("blobs", 1_000_000, 16, 25),
    Case("blobs", 500, 2048, 2),
    Case("blobs", 500, 2048, 256),
    Case("blobs", 100_003, 128, 64),
    Case("resnet-map", 49_000, 512, 256),
    Case("blobs", 48_000, 2048, 25),
    Case("blobs", 5_000, 2048, 256),
]


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_full_ranking(race, case, contender):
    x, centres = torch.from_numpy(points(case)), torch.from_numpy(centres_of(case))
    work = {"flops": 2 * x.numel() * case.K, "traffic": x.nbytes + 8 * case.N * case.K}
    race("Full ranking", case, contender, lambda: CONTENDERS[contender](x, centres), **work)
