"""Audits of models on a real GPU give what they give on the CPU."""

import copy

import pandas as pd
import pytest
import timm
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from excavate.dropin import captum
from excavate.posthoc import ace, completeness, concept_shap, discover_concepts, tcav

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.LSTM(4, 8, batch_first=True), nn.Linear(8, 3)

    def forward(self, x, attention_mask):
        packed = pack_padded_sequence(x, attention_mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        return self.head(self.layer(packed)[1][0][-1])


def sequences(count, shift):
    return torch.randn(count, 6, 4) + shift, (torch.arange(6) < torch.randint(3, 7, (count, 1))).long()


def pictures(count, shift):
    x = torch.rand(count, 3, 32, 32)
    x[:, 0, :16, :16] += shift
    return x


def vit():
    return timm.models.VisionTransformer(img_size=32, patch_size=8, embed_dim=32, depth=2, num_heads=2, num_classes=3)


def cnn():
    pooled = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), *pooled, nn.Linear(8, 3), nn.Softmax(1))


MODELS = {"vit": (vit, "blocks.0", pictures), "cnn": (cnn, "1", pictures), "lstm": (Recurrent, "layer", sequences)}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("precision", ["float32", "half", "autocast"])
def test_effects(name, pool, precision):
    make, layer, draw = MODELS[name]
    net, examples = make(), ({"c": draw(40, 0.5)}, draw(80, 0), draw(20, 0))
    (expected,) = tcav(net, layer, *examples, 0, pool=pool).findings
    net = net.cuda().half() if precision == "half" else net.cuda()
    with torch.autocast("cuda", torch.float16, enabled=precision == "autocast"):
        result = tcav(net, layer, *examples, 0, pool=pool)
    (found,) = result.findings
    assert (found.effect, found.logit_shift) == pytest.approx((expected.effect, expected.logit_shift), 0.05, 0.05)
    assert result.cavs["c", layer].is_cuda


@pytest.mark.parametrize("name", ["vit", "cnn"])
@pytest.mark.parametrize("mode", ["segments", "fast"])
def test_ace(name, mode, tmp_path):
    make, layer, draw = MODELS[name]
    net, own = make().cuda().eval(), draw(16, 2)
    result = ace(net, layer, own, draw(8, 0), int(net(own.cuda()).mean(0).argmax()), mode=mode, clusters=3)
    assert result.vectors.is_cuda
    assert result.evaluate(own, counts=[0, 1])["destroying"]["importance"][0] == 1
    assert result.report(tmp_path / "ace.html").stat().st_size > 1000


def test_completeness():
    head, features, vectors = nn.Linear(16, 3), torch.randn(300, 16), torch.randn(4, 16)
    on_gpu = features.cuda(), copy.deepcopy(head).cuda(), None
    expected = concept_shap(features, head, None, vectors).values
    torch.testing.assert_close(concept_shap(*on_gpu, vectors).values.cpu(), expected, atol=1e-3, rtol=1e-3)
    assert completeness(*on_gpu, discover_concepts(*on_gpu, 3).vectors).score > 0.9


def test_captums_interface(tmp_path):
    net, scores = cnn(), []
    concepts = [captum.Concept(i, str(i), pictures(30, i).repeat(2, 1, 1, 1).split(16)) for i in range(2)]
    inputs = pictures(10, 0)
    for device in ("cpu", "cuda"):
        found = captum.TCAV(net.to(device), "1", save_path=str(tmp_path / device)).interpret(inputs, [concepts], 0)
        scores.append(pd.Series(found["0-1"]["1"]["magnitude"].tolist()))
    pd.testing.assert_series_equal(*scores, rtol=0.05)
