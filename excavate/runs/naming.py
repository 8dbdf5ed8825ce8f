"""Suggests a name for each discovered concept, from a word list and the examples that the run keeps."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from excavate_cem.pretrained import load_processor, load_transformer

from ..encoders.base import Exhibit
from ..encoders.choice import DEFAULT_TEXT_MODEL
from ..encoders.pictures import from_address
from ..encoders.pretrained import loading
from ..encoders.texts import Texts
from ..errors import InputError
from .fitted import Concept, Fitted

DEFAULT_IMAGE_TEXT_MODEL = "google/siglip-base-patch16-224"
_MOST_WORDS, _BATCH = 100_000, 64


def _by_text(name: str, exhibits: list[Exhibit], words: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
    encoder = Texts(name, device)
    return encoder.encode([exhibit["text"] for exhibit in exhibits]), encoder.encode(words)


@torch.no_grad()
def _by_picture(name: str, exhibits: list[Exhibit], words: list[str], device: torch.device) -> tuple[Tensor, Tensor]:
    with loading(name):
        net = load_transformer(name).to(device).eval()
        processor = load_processor(name, "AutoProcessor")
    if not hasattr(net, "get_image_features") or not hasattr(net, "get_text_features"):
        raise InputError(f"{name} is not an image-text model such as {DEFAULT_IMAGE_TEXT_MODEL}.")

    def embed(tower: Callable[..., Tensor], kind: str, items: Sequence[object], **options: object) -> Tensor:
        batches = (
            processor(**{kind: items[i : i + _BATCH]}, return_tensors="pt", **options)
            for i in range(0, len(items), _BATCH)
        )
        outputs = (tower(**batch.to(device)) for batch in batches)
        return torch.cat([getattr(output, "pooler_output", output) for output in outputs])

    pictures = [from_address(exhibit["picture"]) for exhibit in exhibits]
    texts = embed(net.get_text_features, "text", words, padding="max_length", truncation=True)
    return embed(net.get_image_features, "images", pictures), texts


def suggested(fitted: Fitted, words: Sequence[str], model: str | None, device: torch.device) -> list[Concept]:
    """Each concept gets the word that fits its prototypes best, beyond how it fits all the run's examples."""
    words = [] if isinstance(words, str) else list(dict.fromkeys(word.strip() for word in words if word.strip()))
    if not 2 <= len(words) <= _MOST_WORDS:
        raise InputError(f"Suggesting names takes a list of 2 to {_MOST_WORDS:,} words or phrases, got {len(words):,}.")
    if not fitted.labels.shape[1]:
        return fitted.concepts
    exhibits, position = list(fitted.exhibits.values()), {row: i for i, row in enumerate(fitted.exhibits)}
    if "cells" in exhibits[0]:
        raise InputError("Names can be suggested for images and texts. For columns, see those that the report lists.")
    embed, default = (
        (_by_text, DEFAULT_TEXT_MODEL) if "text" in exhibits[0] else (_by_picture, DEFAULT_IMAGE_TEXT_MODEL)
    )
    examples, names = (functional.normalize(each, dim=1) for each in embed(model or default, exhibits, words, device))
    fit = (examples - examples.mean(0)) @ functional.normalize(names - names.mean(0), dim=1).T
    return [
        concept
        if concept.provided or not concept.prototypes
        else replace(
            concept, suggestion=words[int(fit[[position[row] for row in concept.prototypes]].mean(0).argmax())]
        )
        for concept in fitted.concepts
    ]
