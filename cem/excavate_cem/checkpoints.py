"""Imports CEMs trained by ``OscarPi/cem-concept-discovery`` or ``mateoespinosa/cem``."""

import copy
import math
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .backbones import build_backbone
from .model import CEM, Layout
from .pretrained import ImageEncoder

# Each part's name in the two code bases.
_GENERATORS = "concept_embedding_generators|concept_context_generators"
_SCORERS = "scoring_function|concept_prob_generators"
_PREDICTOR = "label_predictor|c2y_model"
_ENCODER = "pre_concept_model."
_RESNETS = {(2, False): "resnet18", (6, False): "resnet34", (6, True): "resnet50", (23, True): "resnet101"}
# How both code bases prepare birds and animals. Their other recipes differ, and a checkpoint does not record its own.
_USUAL_PHOTOS = {"input_size": (3, 299, 299), "crop_pct": None, "mean": (0.5,) * 3, "std": (2.0,) * 3, "assumed": True}


@dataclass(frozen=True)
class Preprocessing:
    """How a ResNet's photographs were prepared: brought to ``size`` pixels, from 0 to 1, then (x − mean) / std.

    With ``crop`` the middle is cut out unscaled. For tensors that are normalised already, give mean 0 and std 1.
    """

    size: int
    mean: float | Sequence[float]
    std: float | Sequence[float]
    crop: bool = False

    def options(self) -> dict[str, Any]:
        mean, std = (torch.as_tensor(each, dtype=torch.float64).flatten() for each in (self.mean, self.std))
        if self.size < 1 or not {len(mean), len(std)} <= {1, 3} or not (std > 0).all() or not mean.isfinite().all():
            raise ValueError(f"Expected a size, and one or three means and positive stds, got {self}.")
        return {
            "input_size": (3, self.size, self.size),
            "crop_pct": None if self.crop else 1.0,
            "mean": mean.expand(3).tolist(),
            "std": std.expand(3).tolist(),
        }


def import_cem(
    path: str | Path,
    backbone: nn.Module | None = None,
    *,
    activation: str | None = "leakyrelu",
    sigmoidal_embedding: bool = False,
    input_shape: Sequence[int] | None = None,
    preprocessing: Preprocessing | None = None,
) -> CEM:
    """Read a state dict, without running any code from the file.

    Args:
        backbone: A module of the encoder's architecture, which is copied. The small CNN and
            torchvision's ResNets are recognised without it.
        activation: The run's ``embedding_activation``, which a checkpoint does not record:
            ``"leakyrelu"``, ``"relu"``, ``"sigmoid"`` or ``None``.
        sigmoidal_embedding: The first release's option of that name, which is not recorded either.
        input_shape: ``[channels, H, W]``, for a small CNN whose images are not square.
        preprocessing: That of a ResNet. Without it, the middle 299 pixels and (x − 0.5) / 2 are tried, and images
            that do not fit that are refused.
    """
    state = read_state(Path(path))
    generators, scorers, layers = (_linear_layers(state, part) for part in (_GENERATORS, _SCORERS, _PREDICTOR))
    if not (generators and scorers and layers):
        kind = "a Concept Bottleneck Model, which has no embeddings" if "x2c" in "".join(state) else "not a known CEM"
        raise ValueError(f"{path} is {kind}. Its first keys are {list(state)[:4]}.")
    if "concept_context_generators.0.weight" in state:
        activation = None  # the first release numbers a generator's layer only if it has an activation
    C, (pair, latent), outputs = len(generators), generators[0][0].shape, len(layers[-1][0])
    layout = Layout(
        activation="none" if activation is None else activation.lower(),
        sigmoid_after=sigmoidal_embedding,
        shared_scorer=len(scorers) == 1,
        append_probability=layers[0][0].shape[1] == C * (pair // 2 + 1),
        hidden=tuple(len(weight) for weight, _ in layers[:-1]),
        single_logit=outputs == 1,
    )
    encoder = {key.removeprefix(_ENCODER): value for key, value in state.items() if key.startswith(_ENCODER)}
    photos = _USUAL_PHOTOS if preprocessing is None else preprocessing.options()
    ours = {}
    for position, kind in enumerate(("weight", "bias")):
        ours[f"generators.{kind}"] = torch.cat([layer[position] for layer in generators])
        ours[f"scorer.{kind}"] = torch.cat([layer[position] for layer in scorers])
        ours |= {f"predictor.{2 * i}.{kind}": layer[position] for i, layer in enumerate(layers)}
    try:
        with torch.random.fork_rng([]):  # new layers draw first weights
            model = CEM(nn.Identity(), latent, C, max(outputs, 2), embedding_size=pair // 2, layout=layout)
            model.load_state_dict(ours)
            model.backbone = _restore_encoder(encoder, backbone, input_shape, latent, photos)
    except RuntimeError as error:
        raise ValueError(f"The weights in {path} do not fit: {error}") from error
    if preprocessing and (backbone or not isinstance(model.backbone, ImageEncoder)):
        raise ValueError(f"Preprocessing is for a ResNet that is recognised in the checkpoint, and {path} has none.")
    return model.eval()


def read_state(path: Path) -> dict[str, Tensor]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError) as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors and so could run code. If you trust it, load it yourself "
            "and save model.state_dict()."
        ) from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{path} holds a {type(state).__name__}, not a state dict.")
    return {str(key): value for key, value in state.get("state_dict", state).items() if isinstance(value, Tensor)}


def _linear_layers(state: dict[str, Tensor], part: str) -> list[tuple[Tensor, Tensor]]:
    """The weight and bias of each of a part's layers, in the order of their numbers."""
    keys = [key for key in state if re.match(rf"({part})\.", key)]
    for key in keys:
        plain = re.fullmatch(rf"({part})(\.\d+)*\.(weight|bias)", key)
        spaced = part != _PREDICTOR or not any(int(number) % 2 for number in re.findall(r"\.(\d+)", key))
        if not (plain and spaced and state[key].ndim == (2 if key.endswith("weight") else 1)):
            raise ValueError(f"{key} belongs to a custom module. Only linear layers with LeakyReLU can be imported.")
    stems = sorted(
        {key.rpartition(".")[0] for key in keys}, key=lambda stem: [int(n) for n in re.findall(r"\.(\d+)", stem)]
    )
    weights = [state[f"{stem}.weight"] for stem in stems]
    return [(w, state.get(f"{stem}.bias", torch.zeros(len(w)))) for stem, w in zip(stems, weights, strict=True)]


def _restore_encoder(
    state: dict[str, Tensor], own: nn.Module | None, shape: Sequence[int] | None, latent: int, photos: dict[str, Any]
) -> nn.Module:
    blocks = len({key.split(".")[1] for key in state if key.startswith("layer3.")}), "layer1.0.conv3.weight" in state
    encoder: nn.Module
    if own is not None:
        encoder = copy.deepcopy(own)
        encoder.load_state_dict(state)
    elif not state:
        encoder = build_backbone("identity", [latent])
    elif {key.split(".")[0] for key in state} == set(map(str, (0, 1, 3, 4, 6, 7, 9, 10, 13))):
        side = math.isqrt(state["13.weight"].shape[1] // 16)
        encoder = build_backbone("paper-cnn", shape or (state["0.weight"].shape[1], side, side), outputs=latent)
        # Ours has one more layer in front, which sets the memory layout.
        encoder.load_state_dict({re.sub(r"^\d+", lambda n: str(int(n[0]) + 1), key): t for key, t in state.items()})
    elif blocks in _RESNETS and "fc.weight" in state:
        encoder = ImageEncoder(_RESNETS[blocks], pretrained=False, num_classes=latent, **photos)
        encoder.net.load_state_dict(state)
    else:
        raise ValueError("This checkpoint has an encoder of its own. Pass one like it: import_cem(path, backbone=net).")
    return encoder
