"""Every back end's primitives against the torch reference, on awkward shapes."""

import pytest
import torch
from torch.testing import assert_close

from excavate_kernels.backends.reference import Backend
from excavate_kernels.points import PointSets

REFERENCE = Backend()
# Set sizes, features, centres: one row, a tile plus one, ragged sets, more centres than one tile holds.
SHAPES = [((1,), 1, 1), ((65,), 6, 3), ((129, 40, 128), 17, 7), ((300,), 70, 35), ((64, 257), 16, 2)]


@pytest.fixture(params=SHAPES, ids=str)
def case(request):
    return request.param


@pytest.fixture(params=[torch.float32, torch.float64], ids=["f32", "f64"])
def dtype(request, backend):
    if request.param == torch.float64 and backend.name in ("triton", "cuml"):
        pytest.skip("float64 goes to the torch back end")
    return request.param


@pytest.fixture
def points(case, dtype, device):
    sizes, D, _ = case
    torch.manual_seed(0)
    sets = [(torch.randn(n, D, dtype=dtype) + 100).to(device) for n in sizes]
    present = PointSets.of(sets).present
    return PointSets.of(sets, torch.randint(0, 3, present.shape).to(device, dtype) * present)


def problems(points, K):
    """Three problems on each set: all K centres, none (skipped), and fewer."""
    S, _, D = points.x.shape
    k = torch.tensor([K, 0, (K + 1) // 2], dtype=torch.int32).repeat(S, 1)
    return torch.randn(S, 3, K, D).to(points.x), k.to(points.x.device)


def random_rows(points, *shape):
    return (torch.rand(len(points.sizes), *shape).to(points.x.device) * points.sizes[:, None, None]).long()


def test_nearest(backend, points, case):
    centres, k = problems(points, case[2])
    assert_close(backend.nearest(points, centres, k), REFERENCE.nearest(points, centres, k), rtol=1e-4, atol=1e-5)


def test_nearest_gives_ties_to_the_lower_centre(backend, device):
    # Whole numbers about a mean of zero, so that no rounding breaks the ties.
    points = PointSets.of([torch.tensor([[-3.0, 1.0], [3.0, -1.0]], device=device)])
    centres = torch.tensor([[9.0, 9.0]] + [[0.0, 0.0]] * 39, device=device)[None, None]
    labels, _ = backend.nearest(points, centres, torch.tensor([[40]], dtype=torch.int32, device=device))
    assert labels.flatten().tolist() == [1, 1]


def test_lloyd_steps(backend, points, case):
    centres, k = problems(points, case[2])
    states = []
    for each in (backend, REFERENCE):
        labels = k.new_full((*k.shape, points.x.shape[1]), -1)
        sums = centres.new_zeros((*centres.shape[:3], centres.shape[3] + 2), dtype=torch.float64)
        moved = centres.clone()
        memory = each.lloyd_memory(points, moved)
        steps = [each.lloyd_step(points, moved, k, labels, sums, memory) for _ in range(3)]
        states.append((labels, sums, moved, steps))
    assert_close(*states, rtol=1e-4, atol=1e-4)


def test_squared_distances(backend, points, case):
    centres = problems(points, case[2])[0][:, 0].contiguous()
    found, expected = (
        each.squared_distances(points, centres) * points.present[:, None] for each in (backend, REFERENCE)
    )
    assert_close(found, expected)


@pytest.mark.parametrize("expected_candidates", [1, 10**6], ids=["computed", "looked-up"])
def test_seed_steps(backend, points, expected_candidates):
    first = random_rows(points, 3, 1)
    uniforms = [torch.rand(len(first), 3, draws, dtype=torch.float64).to(first.device) for draws in (4, 4, 4, 0)]
    results = []
    for each in (backend, REFERENCE):
        memory, steps = each.seeding_memory(points, 3, expected_candidates), [(None, first)]
        for chances in uniforms:
            steps.append(each.seed_step(points, steps[-1][1], chances, memory))
        results.append(steps[1:])
    assert_close(*results)


@pytest.mark.parametrize(("D", "K", "seed"), [(16, 12, 0), (3, 70, 1), (70, 9, 2), (130, 40, 3), (24, 8, 4)])
def test_skipped_distances_change_no_label(backend, dtype, D, K, seed):
    if backend.name != "native":
        pytest.skip("only the native back end skips distances")
    torch.manual_seed(seed)
    # Few true dimensions and no clusters, so that centres creep for many steps.
    points = PointSets.of([torch.randn(n, 3, dtype=dtype) @ torch.randn(3, D, dtype=dtype) + 50 for n in (2500, 1001)])
    centres = points.take(torch.randperm(1001)[: 2 * K].view(1, 2, K).expand(2, 2, K))
    k = torch.tensor([[K, K - 1]] * 2, dtype=torch.int32)
    labels, sums = k.new_full((2, 2, 2500), -1), torch.zeros(2, 2, K, D + 2, dtype=torch.float64)
    memory = backend.lloyd_memory(points, centres)
    for _ in range(40):
        before = centres.clone()
        backend.lloyd_step(points, centres, k, labels, sums, memory)
        own = before.gather(2, labels.clamp(min=0).long()[..., None].expand(-1, -1, -1, D))
        distances = (points.centred[:, None] - own).square().sum(-1) * points.present[:, None]
        assert_close(distances, REFERENCE.nearest(points, before, k)[1], rtol=1e-4, atol=D * 1e-5)


def test_distance_sums(backend, points, case):
    S, N, _ = points.x.shape
    labels = torch.randint(case[2], (S, 2, N), dtype=torch.int32).to(points.x.device)
    found, expected = (
        each.distance_sums(points, labels, case[2]) * points.present[:, None, None] for each in (backend, REFERENCE)
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("N", "top"), [(1, 1), (300, 300), (5000, 5000), (5000, 3)])
def test_rank(backend, dtype, device, N, top):
    torch.manual_seed(0)
    x = torch.randint(7, (N + 3, 2)).to(device, dtype)
    order, finite = backend.rank(x[3:], x[:3], top)
    assert finite
    assert torch.equal(order, REFERENCE.rank(x[3:], x[:3], top)[0])
    x[-1, 1] = torch.nan
    assert not backend.rank(x[3:], x[:3], top)[1]


@pytest.mark.parametrize(("N", "A", "B"), [(1, 1, 1), (33, 3, 70), (1000, 17, 8), (16_385, 2, 5)])
def test_agreement_counts(backend, device, N, A, B):
    torch.manual_seed(0)
    a, b = (torch.tensor([0, 1, torch.nan])[torch.randint(3, (N, C))].to(device) for C in (A, B))
    results = []
    for each in (backend, REFERENCE):
        (left, left_invalid), (right, right_invalid) = each.pack_labels(a), each.pack_labels(b)
        assert not left_invalid
        assert not right_invalid
        results.append((each.count_pairs(left, right, N), each.count_pairs(right, right, N)))
    assert_close(*results)
    b[-1, -1] = 0.5
    assert backend.pack_labels(b)[1]
