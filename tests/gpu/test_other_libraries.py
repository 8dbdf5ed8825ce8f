"""What we ask of transformers and CuPy, which matters only on a GPU."""

import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from excavate.errors import InputError
from excavate.posthoc.subject import load_subject
from excavate.runs import naming
from excavate_cem import TextEncoder
from excavate_kernels.arrays import like

ROOT = Path(__file__).parents[2]


def test_no_model_is_loaded_with_kernels_from_the_hub(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=5, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    transformers.BertForSequenceClassification(config).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    load, asked = transformers.PreTrainedModel.from_pretrained.__func__, []

    def spy(cls, *args, **options):
        asked.append(options.get("use_kernels"))
        return load(cls, *args, **options)

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(spy))
    TextEncoder(str(tmp_path))
    load_subject(str(tmp_path), device="cpu")
    with pytest.raises(InputError, match="not an image-text model"):
        naming._by_picture(str(tmp_path), [], [], torch.device("cpu"))
    assert asked == [False] * 3


def test_there_is_one_loader():
    sources = [path for folder in ("excavate", "cem") for path in (ROOT / folder).rglob("*.py")]
    loaders = [path for path in sources if ".from_pretrained(" in path.read_text(encoding="utf-8")]
    assert loaders == [ROOT / "cem/excavate_cem/pretrained.py"]


def test_a_result_on_the_cpu_goes_back_to_cupy(monkeypatch):
    class Array:
        __module__ = "cupy"
        device = nullcontext()

        def __init__(self, values):
            self.values = values

    def from_dlpack(tensor):
        raise TypeError("CPU arrays cannot be directly imported to CuPy")

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(asarray=Array, from_dlpack=from_dlpack))
    result = like(torch.arange(3), Array(np.zeros(1)))
    assert isinstance(result, Array)
    assert result.values.tolist() == [0, 1, 2]
