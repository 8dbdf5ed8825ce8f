import pytest
from sklearn import metrics

from excavate_kernels import silhouette_score
from points import Case, labels_of, points

CONTENDERS = {"ours": silhouette_score, "scikit-learn": metrics.silhouette_score}
CASES = [
    Case("blobs", 500, 6, 2),
    Case("blobs", 5_000, 6, 2),
    Case("cem", 5_000, 16, 25),
    Case("blobs", 5_003, 32, 8),
    Case("blobs", 5_003, 31, 256),
    Case("blobs", 20_000, 32, 256),
    Case("cem", 50_000, 16, 7),
    Case("blobs", 500, 2048, 8),
    Case("resnet", 1_000, 512, 20),
    Case("blobs", 10_007, 128, 64),
    Case("resnet-map", 20_000, 512, 25),
    Case("blobs", 5_000, 2048, 256),
]


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_silhouette(race, case, contender):
    x, labels = points(case), labels_of(case)
    # Each pair once.
    race("Exact silhouette", case, contender, lambda: CONTENDERS[contender](x, labels), flops=case.N**2 * case.D)
