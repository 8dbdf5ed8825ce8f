import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from excavate import InputError, load
from excavate.data import inputs
from excavate.runs import streaming
from excavate_cem import run_cem


@pytest.fixture
def small_memory(monkeypatch):
    monkeypatch.setattr(streaming, "_MOST_ROWS_HELD", 1000)
    monkeypatch.setattr(inputs, "MOST_BYTES_HELD", 1000)


@pytest.mark.usefixtures("small_memory")
@pytest.mark.parametrize("form", ["float32", "float16", "dataset"])
def test_rows_beyond_the_sample_are_labelled_saved_and_reviewed(quick, train, tmp_path, form):
    np.save(tmp_path / "x.npy", train.x.astype("float32" if form == "dataset" else form))
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    x = TensorDataset(torch.tensor(np.array(x))) if form == "dataset" else x
    fitted = quick(epochs=12).fit(x, train.y, train.concepts)
    assert fitted.evaluate(x, train.y, train.concepts, train.bank, train_bank=train.bank)["bank_recovered"] == 8
    model = load(fitted.save(tmp_path / "run"))
    assert model.labels_.shape == (1500, 8)
    assert (np.corrcoef(model.labels_.T, train.bank.T)[:8, 8:].max(1) > 0.95).all()
    first = model.concepts_[2]
    assert (first.size, model.labels_[first.prototypes, 0].all()) == (model.labels_[:, 0].sum(), True)
    assert (model.predict(x) == train.y).mean() > 0.97
    merged = model.review(merge=[["discovered 1", "discovered 2"]])
    assert np.array_equal(merged.labels_[:, 0], model.labels_[:, :2].max(1))


@pytest.mark.usefixtures("small_memory")
def test_a_bad_row_of_a_stream_is_named_before_training(quick, train):
    x = torch.tensor(train.x)
    x[1400, 3] = torch.nan
    with pytest.raises(InputError, match="row 1400"):
        quick().fit(TensorDataset(x), train.y)


class Cramped(nn.Linear):
    def forward(self, x):
        if len(x) > 40:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
        return super().forward(x)


def test_running_out_of_memory_shrinks_the_batch_or_says_what_to_change(quick, train):
    with pytest.raises(InputError, match="Lower the batch size"):
        quick(backbone=Cramped(24, 8)).fit(train.x, train.y)
    model = quick(max_concepts=0, backbone=Cramped(24, 8), batch_size=32, epochs=1).fit(train.x, train.y).model_
    x = torch.tensor(train.x).float()
    torch.testing.assert_close(run_cem(model, x).latent, nn.Linear.forward(model.backbone, x))


@pytest.mark.parametrize(
    ("x", "y", "concepts", "message"),
    [
        (np.ones((30, 2)), np.arange(30) % 2, np.zeros((30, 2001)), "limit is 2,000"),
        (np.ones((100_002, 1)), np.arange(100_002) // 2, None, "limit is 50,000"),
        (np.ones((20, 500_001), np.float32), np.arange(20) % 2, None, "limit is 500,000"),
    ],
)
def test_limits(quick, x, y, concepts, message):
    with pytest.raises(InputError, match=message):
        quick().fit(x, y, concepts)
