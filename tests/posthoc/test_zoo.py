"""Tiny, randomly initialised architectures: at every block, the effect is that of plain hooks."""

from functools import partial

import numpy as np
import pytest
import timm
import torch
import torchvision
from timm.layers import GatedMlp
from timm.models.mlp_mixer import Affine, ResBlock, SpatialGatingBlock
from torch import nn

from excavate.posthoc import ace, tcav
from excavate.posthoc.stages import default_layers
from excavate.posthoc.subject import Subject, load_subject

VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "depth": 2, "num_heads": 2}
MIXER = {"img_size": 32, "patch_size": 8, "embed_dim": 24, "num_blocks": 2}
# Each with its options, the class of its blocks, and their numbers of features.
TIMM = {
    "resnet10t": ({"channels": (8, 12, 16, 20)}, "BasicBlock", [8, 12, 16, 20]),
    "test_efficientnet": ({}, "InvertedResidual", [48, 64]),
    "densenet121": ({"growth_rate": 4, "block_config": (1, 2)}, "DenseBlock", [12, 14]),
    "convnext_atto": ({"depths": (1, 1, 1, 1), "dims": (8, 12, 16, 20)}, "ConvNeXtBlock", [8, 12, 16, 20]),
    "vit_tiny_patch16_224": (VIT, "Block", [24, 24]),
    "vit_base_patch16_reg4_gap_256": (VIT, "Block", [24, 24]),
    "deit_tiny_distilled_patch16_224": (VIT, "Block", [24, 24]),
    "beit_base_patch16_224": (VIT, "Block", [24, 24]),
    "cait_xxs24_224": (VIT, "LayerScaleBlock", [24, 24]),
    "swin_tiny_patch4_window7_224": (
        {"img_size": 32, "patch_size": 2, "window_size": 4, "embed_dim": 12, "depths": (2, 1), "num_heads": (2, 2)},
        "SwinTransformerBlock",
        [12, 12, 24],
    ),
    "MlpMixer": (MIXER, "MixerBlock", [24, 24]),
    "MlpMixer ResMLP": ({**MIXER, "block_layer": ResBlock, "norm_layer": Affine, "mlp_ratio": 2}, "ResBlock", [24, 24]),
    "MlpMixer gMLP": (
        {**MIXER, "block_layer": SpatialGatingBlock, "mlp_layer": GatedMlp, "mlp_ratio": 2},
        "SpatialGatingBlock",
        [24, 24],
    ),
    "MetaFormer": ({"depths": (1, 1), "dims": (8, 12)}, "MetaFormerBlock", [8, 12]),
    "vit_tiny_r_s16_p8_224": ({**VIT, "img_size": 64, "patch_size": 4}, "Block", [24, 24]),
    "mobilevit_xxs": ({}, "Block", [64] * 2 + [80] * 4 + [96] * 3),
    "pvt_v2_b0": ({"depths": (1, 1, 1, 1), "embed_dims": (8, 16, 20, 24)}, "Block", [8, 16, 20, 24]),
}
BERT = {"vocab_size": 50, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {
    "bert": (BERT, "BertLayer"),
    "roberta": (BERT, "RobertaLayer"),
    "deberta-v2": ({**BERT, "pooler_hidden_size": 24}, "DebertaV2Layer"),
    "distilbert": ({"vocab_size": 50, "dim": 24, "n_layers": 2, "n_heads": 2, "hidden_dim": 32}, "TransformerBlock"),
    "gpt2": ({"vocab_size": 50, "n_embd": 24, "n_layer": 2, "n_head": 2}, "GPT2Block"),
    "llama": (BERT, "LlamaDecoderLayer"),
}
VISION = {
    "vit": ({**BERT, "image_size": 32, "patch_size": 8}, "ViTLayer", [24, 24]),
    "swin": (
        {"image_size": 32, "patch_size": 2, "window_size": 4, "embed_dim": 12, "depths": [1, 1], "num_heads": [2, 2]},
        "SwinLayer",
        [12, 24],
    ),
    "convnext": ({"num_stages": 2, "hidden_sizes": [8, 12], "depths": [1, 1]}, "ConvNextLayer", [8, 12]),
    "resnet": ({"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 1]}, "ResNetStage", [8, 12]),
}


def pictures(side=32):
    concept, pool, inputs = (torch.rand(count, 3, side, side) for count in (10, 14, 6))
    concept[:, 0, ::2] += 0.5
    return concept, pool, inputs


def texts(count, shortest, longest=12, word=None):
    ids = torch.randint(5, 50, (count, longest))
    lengths = torch.randint(shortest, longest + 1, (count, 1))
    mask = torch.arange(longest) < lengths
    if word:
        ids[:, 1:3] = ids[torch.arange(count)[:, None], lengths - 1] = word
    return {"input_ids": ids.where(mask, 1), "attention_mask": mask.long()}


def blocks(net, kind):
    return [name for name, module in net.named_modules() if type(module).__name__ == kind]


def from_timm(name):
    """By its name, or by that of its class where the named models fix their sizes."""
    make = partial(timm.create_model, name) if timm.is_model(name) else getattr(timm.models, name.split()[0])
    net = make(num_classes=3, **TIMM[name][0])
    for module in net.modules():  # some start with a head of zeros
        if isinstance(module, nn.Linear) and not module.weight.any():
            module.reset_parameters()
    return net


def from_transformers(kind, options, task):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, num_labels=3, pad_token_id=1, **options)
    return getattr(transformers, f"AutoModelFor{task}Classification").from_config(config).eval()


def check(by_hooks, net, layers, widths, examples, logit=lambda output: output[:, 0]):
    concept, pool, inputs = examples
    assert len(layers) == len(widths)
    expected = {layer: by_hooks(net, layer, *examples, logit) for layer in layers}
    for pooling in (None, "mean"):
        result = tcav(net, layers, {"c": concept}, pool, inputs, 0, pool=pooling, runs=2, classifier="mean")
        assert {each.layer: each.effect for each in result.findings} == pytest.approx(expected, rel=0.01, abs=0.01)
    assert [len(result.cavs["c", layer]) for layer in layers] == widths


@pytest.mark.parametrize("name", TIMM)
def test_timm(by_hooks, name):
    options, kind, widths = TIMM[name]
    net = from_timm(name)
    check(by_hooks, net, blocks(net, kind), widths, pictures(options.get("img_size", 32)))


@pytest.mark.parametrize("name", TEXT)
def test_transformers_for_text(by_hooks, name):
    options, kind = TEXT[name]
    net = from_transformers(name, options, "Sequence")
    examples = texts(20, 12, word=7), texts(30, 12), texts(8, 12)
    check(by_hooks, net, blocks(net, kind), [24, 24], examples, lambda output: output.logits[:, 0])
    assert default_layers(Subject(net, None, {}, []), examples[2], most=2) == blocks(net, kind)


@pytest.mark.parametrize("name", VISION)
def test_transformers_for_images(by_hooks, name):
    options, kind, widths = VISION[name]
    net = from_transformers(name, options, "Image")
    check(by_hooks, net, blocks(net, kind), widths, pictures(), lambda output: output.logits[:, 0])


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama"])
@pytest.mark.parametrize("longest", [12, 15])
def test_texts_of_any_length_are_lined_up_where_the_head_reads_them(name, longest):
    options, kind = TEXT[name]
    net = from_transformers(name, options, "Sequence")
    for norm in {"ln_f", "norm"} & set(dict(net.base_model.named_children())):
        setattr(net.base_model, norm, nn.Identity())  # leaves a linear head, for which first order is exact
    concept = texts(40, 4, longest, word=7)
    last = blocks(net, kind)[-1]
    (found,) = tcav(net, last, {"c": concept}, texts(200, 4), texts(60, 4), 0, pool="mean", runs=2).findings
    assert found.effect == pytest.approx(found.logit_shift, rel=0.02)


@pytest.mark.parametrize(
    ("name", "layer", "side"),
    [
        ("vit_tiny_patch16_224", "blocks.0", 4),
        ("vit_base_patch16_reg4_gap_256", "blocks.0", 4),
        ("deit_tiny_distilled_patch16_224", "blocks.0", 4),
        ("MlpMixer", "stem", 4),
        ("swin_tiny_patch4_window7_224", "layers.1", 8),
    ],
)
def test_fast_ace_finds_a_square_among_patch_tokens(squares, name, layer, side):
    net = from_timm(name)
    result = ace(net, layer, squares.draw(12, 0), squares.draw(8), 0, mode="fast", clusters=2)
    assert result.cut.vectors.shape == (12 * side**2, 24)
    reds = [
        [float(image[0][mask].mean()) > 0.75 for image, mask in map(result.cut.unit, c.members)]
        for c in result.concepts
    ]
    assert sorted(sum(each) / len(each) for each in reds) == [0, 1]


@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("resnet18", ["layer2", "layer3", "layer4"]),
        ("densenet121", ["features.denseblock3", "features.transition3", "features.denseblock4"]),
        ("swin_t", ["features.3", "features.5", "features.7"]),
    ],
)
def test_torchvision_by_name_with_its_own_preprocessing(squares, tmp_path, name, layers):
    torch.save(torchvision.models.get_model(name, num_classes=4).state_dict(), tmp_path / "weights.pt")
    subject = load_subject(f"torchvision/{name}", tmp_path / "weights.pt", "cpu")
    squares.write(tmp_path / "white", torch.ones(2, 3, 40, 60))
    paths = sorted((tmp_path / "white").iterdir())
    torch.testing.assert_close(subject.prepare(paths)[0, 0], torch.full((224, 224), (1 - 0.485) / 0.229))
    assert default_layers(subject, paths) == layers


def test_a_hugging_face_image_classifier_from_the_command(squares, command, tmp_path):
    transformers = pytest.importorskip("transformers")
    from_transformers("vit", VISION["vit"][0], "Image").save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "vit")
    squares.write(tmp_path / "library/red", squares.draw(12, 0))
    squares.write(tmp_path / "random", squares.draw(12))
    given = "--model", tmp_path / "vit", "--random", tmp_path / "random", "--target", "LABEL_1"
    given += "--inputs", tmp_path / "library/red"
    assert command("tcav", *given, "--concepts", tmp_path / "library", "--out", tmp_path / "tcav").status == 0
    assert command("ace", *given, "--fast", "--clusters", 2, "--out", tmp_path / "ace").status == 0
    assert np.load(tmp_path / "ace/vectors.npy").shape == (2, 24)


def test_an_effect_does_not_depend_on_the_other_concepts():
    net = from_transformers("llama", BERT, "Sequence")
    concepts, pool, inputs = {"word": texts(30, 4, word=7), "long": texts(300, 12)}, texts(60, 4), texts(20, 4)
    alone, together = (
        tcav(net, "model.layers.0", own, pool, inputs, 0, runs=2).to_frame().set_index("concept").effect["word"]
        for own in ({"word": concepts["word"]}, concepts)
    )
    assert alone == pytest.approx(together, abs=1e-4)
