"""The GPU back ends against each other and against flash-kmeans. Data start and end on the device."""

import pytest
import torch

import excavate_kernels as kernels
from excavate_kernels.kmeans import fit_kmeans
from excavate_kernels.points import PointSets
from points import Case, centres_of, labels_of, points
from test_agreement import labels

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA GPU")
BACKENDS = {"ours": "triton", "torch back end": "torch", "cuML back end": "cuml"}


@pytest.fixture(params=BACKENDS)
def contender(request):
    status = kernels.backend_status()[BACKENDS[request.param]]
    if not status.available:
        pytest.skip(status.reason)
    with kernels.use_backend(BACKENDS[request.param]):
        yield request.param


def on_gpu(*arrays):
    return [torch.as_tensor(array).cuda() for array in arrays]


@pytest.mark.parametrize("N", [50_000, 1_000_000])
def test_silhouette(race, contender, N):
    if N > 100_000 and contender == "torch back end":
        pytest.skip("would take many minutes")
    case = Case("blobs", N, 16, 8)
    x, clusters = on_gpu(points(case), labels_of(case))
    race("GPU silhouette", case, contender, lambda: kernels.silhouette_score(x, clusters))


@pytest.mark.parametrize("case", [Case("blobs", 1_000_000, 16, 25), Case("blobs", 100_000, 512, 256)], ids=str)
def test_kmeans(race, contender, case):
    x, start = on_gpu(points(case), centres_of(case))
    race("GPU K-Means", case, contender, lambda: kernels.KMeans(case.K, init=start, max_iter=20, tol=0).fit(x))


def test_ranking(race, contender):
    case = Case("blobs", 1_000_000, 16, 25)
    x, centres = on_gpu(points(case), centres_of(case))
    race("GPU ranking", case, contender, lambda: kernels.rank_by_distance(x, centres))


def test_agreement(race, contender):
    a, b = on_gpu(labels(1_000_000, 256), labels(1_000_000, 256))
    race("GPU agreement", "1000000 rows, 256 concepts", contender, lambda: kernels.agreement_matrix(a, b))


@pytest.mark.parametrize("name", ["ours", "flash-kmeans"])
def test_batched_kmeans(race, monkeypatch, name):
    flash_kmeans = pytest.importorskip("flash_kmeans")
    monkeypatch.setenv("TRITON_F32_DEFAULT", "tf32x3")  # the precision of our products
    case = Case("blobs", 20_000, 16, 25)
    x = torch.stack(on_gpu(*(points(case, seed) for seed in range(32))))
    start = x[:, : case.K].contiguous()

    def ours():
        sets = PointSets.of(list(x))
        k = torch.full((len(x), 1), case.K, dtype=torch.int32, device=x.device)
        starts, never = (start - sets.origin[:, None])[:, None], x.new_full((len(x),), -1)
        return fit_kmeans(kernels.select_backend(x.device), sets, starts, k, restarts=1, max_iter=20, tolerance=never)

    def theirs():
        return flash_kmeans.batch_kmeans_Euclid(x, case.K, max_iters=20, init_centroids=start.clone())

    race("GPU batched K-Means, 20 iterations", f"32 of {case}", name, ours if name == "ours" else theirs)
