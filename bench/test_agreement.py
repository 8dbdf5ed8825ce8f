import pytest
import torch

from excavate_kernels import agreement_matrix


def masked_products(a, b):
    a_known, b_known = (~a.isnan()).float(), (~b.isnan()).float()
    a, b = a.nan_to_num(), b.nan_to_num()
    rows, both, a_on, b_on = a_known.T @ b_known, a.T @ b, a.T @ b_known, a_known.T @ b
    return (rows * both - a_on * b_on) / ((a_on * (rows - a_on)).sqrt() * (b_on * (rows - b_on)).sqrt())


def labels(N, C):
    chance = torch.rand(N, C)
    return (chance < 0.3).float().masked_fill_(chance > 0.8, torch.nan)


CONTENDERS = {"ours": agreement_matrix, "masked products": masked_products}


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize(("N", "A", "B"), [(500, 2, 14), (10_000, 16, 14), (100_003, 67, 312), (1_000_000, 256, 256)])
def test_mcc(race, N, A, B, contender):
    torch.manual_seed(0)
    a, b = labels(N, A), labels(N, B)
    case = f"{N} rows, {A} by {B} concepts"
    race("MCC agreement", case, contender, lambda: CONTENDERS[contender](a, b), traffic=a.nbytes + b.nbytes)
