"""What a GPU run depends on, shown on the CPU."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from excavate import discover
from excavate.runs import excavator

SCALARS_THAT_STEER = 40  # one score for each candidate partition of a set, at most


class HostCopies(TorchFunctionMode):
    """Records the size of each tensor that would have to leave a GPU."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("cpu", "numpy", "tolist", "__array__", "__iter__") and arguments[0].ndim:
            self.sizes.append(len(arguments[0]) if function.__name__ == "__iter__" else arguments[0].numel())
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize(
    ("method", "stage", "options"),
    [("split", "excavate_by_splitting", {"max_clusters": 4}), ("paper", "excavate_as_published", {"clusters": 3})],
)
@pytest.mark.parametrize(("backend", "stays"), [("torch", True), ("native", False)])
def test_embeddings_stay_on_the_device(quick, train, monkeypatch, method, stage, options, backend, stays):
    copies, excavate = HostCopies(), getattr(excavator, stage)

    def watched(*arguments):
        with copies:
            return excavate(*arguments)

    monkeypatch.setattr(excavator, stage, watched)
    model = quick(method, 1, backend=backend, epochs=4, batch_size=64, **options).fit(train.x, train.y, train.concepts)
    assert len(model.concepts_) == 3
    # The native back end does hand its arrays to NumPy, which shows that the watch can see it.
    assert (max(copies.sizes, default=0) <= SCALARS_THAT_STEER) == stays


def test_discovery_makes_every_tensor_on_the_device_of_its_input(model, train):
    with torch.no_grad():
        output = model.model_(torch.tensor(train.x, dtype=torch.float32))
    arguments = output.embeddings[:, :1], torch.tensor(train.concepts[:, :1]), train.y, output.latent
    expected = discover(*arguments, max_clusters=4).labels
    assert expected.shape[1] > 0
    # Anything made on the default device would now meet tensors from another, as it would on a GPU.
    with torch.device("meta"), excavator.use_backend("torch"):
        assert discover(*arguments, max_clusters=4).labels.shape == expected.shape


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")
@pytest.mark.parametrize("compile", [False, True])
def test_excavating_on_a_gpu(quick, train, test, compile):
    model = quick(device="cuda", compile=compile).fit(train.x, train.y, train.concepts)
    assert model.evaluate(test.x, test.y, test.concepts, test.bank)["bank_recovered"] == 8
    assert isinstance(model.predict_concepts(test.x), np.ndarray)
