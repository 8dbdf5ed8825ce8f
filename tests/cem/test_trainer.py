import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from excavate_cem import CEM, Batches, ConceptLoss, Schedule, build_backbone, fit_cem, run_cem, train, trainer

CPU = torch.device("cpu")


def problem(n_concepts=2):
    torch.manual_seed(0)
    x = torch.randn(256, 40)
    concepts = (x[:, :n_concepts] > 0).float()
    return CEM(build_backbone("mlp", (40,), x), 128, n_concepts, 2), x, concepts[:, 0].long(), concepts


def squared_error(model, x, y):
    return (model(x) - y).square().mean()


def steps_without_values(extra=lambda value: value):
    """Fake tensors have no values, so anything that would make the host wait for a GPU raises."""
    model = CEM(build_backbone("cnn", (2, 8, 8)), 128, 3, 4).padded(32)
    with FakeTensorMode(allow_non_fake_inputs=True):
        loss = ConceptLoss(torch.ones(32), torch.ones(32), torch.ones(4), torch.ones(2))
        model._apply(lambda tensor: torch.empty_like(tensor))
        step = trainer.Step(model, lambda *arguments: extra(loss(*arguments)), 0.1, compile=False)
        data = torch.empty(64, 2, 8, 8), torch.empty(64, dtype=torch.long), torch.empty(64, 32)
        return [step(batch, 0.01) for batch in Batches(data, 16, CPU, shuffle=True)]


def test_batching_and_the_step_never_wait_for_the_device():
    assert len(steps_without_values()) == 4
    with pytest.raises(RuntimeError, match="local_scalar_dense"):
        steps_without_values(lambda value: value * value.item())


def test_the_step_is_adamw():
    torch.manual_seed(0)
    ours, batch = nn.Linear(3, 2), (torch.randn(8, 3), torch.randn(8, 2))
    theirs = copy.deepcopy(ours)
    train(ours, [batch], squared_error, Schedule(5, 8, 0.1, weight_decay=0.2))
    optimiser = torch.optim.AdamW(theirs.parameters(), 0.1, weight_decay=0.2)
    for _ in range(5):
        optimiser.zero_grad()
        squared_error(theirs, *batch).backward()
        optimiser.step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_training_stops_once_validation_has_not_improved_for_a_while():
    model, x = nn.Linear(1, 1), torch.ones(4, 1)
    schedule = Schedule(100, 4, 0.01, patience=3)
    assert train(model, [(x, 50 * x)], squared_error, schedule, validation=[(x, -50 * x)]) == 4


def test_a_diverged_loss_is_an_error():
    with pytest.raises(FloatingPointError, match="Lower the learning rate"):
        train(nn.Linear(1, 1), [(torch.ones(2, 1), torch.full((2, 1), torch.inf))], squared_error, Schedule(3, 2, 0.1))


def test_shuffled_batches_are_equal_in_size_and_keep_to_their_rows():
    values = torch.arange(200)
    batches = list(Batches([values, -values], 16, CPU, shuffle=True, rows=values[:97]))
    assert {len(a) for a, _ in batches} == {13}
    assert all(torch.equal(a, -b) and a.max() < 97 for a, b in batches)
    assert len(torch.cat([a for a, _ in batches]).unique()) == 91


def test_one_compiled_graph_serves_a_whole_bucket_of_concepts(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(trainer._evaluate, backend=counter, dynamic=False, fullgraph=True)
    monkeypatch.setattr(trainer, "_compiled", lambda _: compiled)
    torch.compiler.reset()
    for n_concepts, rate, graphs in [(2, 0.25, 1), (16, None, 1), (32, None, 1), (33, None, 2)]:
        model, x, y, concepts = problem(n_concepts)
        fit_cem(model, x, y, concepts, Schedule(12, 64, 3e-3), intervention_rate=rate, compile=True)
        assert counter.frame_count == graphs
        assert (run_cem(model, x).task_logits.argmax(1) == y).float().mean() > 0.9


def test_only_long_cuda_runs_compile_by_default():
    cuda = torch.device("cuda")
    assert [trainer.worth_compiling(*case) for case in [(cuda, 10**5), (cuda, 2000), (CPU, 10**6)]] == [
        True,
        False,
        False,
    ]


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize("compile", [False, True])
def test_training_on_a_gpu(compile):
    model, x, y, concepts = problem()
    fit_cem(model.cuda(), x, y, concepts, Schedule(12, 64, 3e-3), compile=compile)
    assert (run_cem(model, x).task_logits.argmax(1).cpu() == y).float().mean() > 0.9
