"""The built-in networks that turn inputs into a CEM's latent."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .scaling import Standardise

LATENT_SIZE = 128
MOST_FEATURES = 500_000  # for the mlp, whose weights and their optimiser then take 3 GB


class ChannelsLast(nn.Module):
    """Convolutions are fastest in this layout, on CPUs and on tensor cores."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last)


class PixelsFirst(nn.Module):
    """Lets a channels-last map be flattened without a copy."""

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)


def _convolution(inputs: int, outputs: int, kernel: int, stride: int) -> list[nn.Module]:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return [layer, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]


class MostlyLinear(nn.Module):
    """A linear map, plus a hidden layer that starts at zero and learns slowly.

    A plain hidden layer mixes the factors of a clean table into clusters of their combinations.
    """

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(0.0)
        self.direct = nn.Linear(inputs, LATENT_SIZE, bias=False)
        self.hidden = nn.Sequential(nn.Linear(inputs, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.1))
        self.correction = nn.Linear(256, LATENT_SIZE, bias=False)
        nn.init.zeros_(self.correction.weight)

    def adapt(self, x: Tensor) -> None:
        # With about as many features as rows, as a pretrained network gives, most of a fit is noise.
        crowding = x[0].numel() / len(x)
        self.dropout.p = 0.6 * min(crowding, 1) if crowding > 0.2 else 0.0

    def forward(self, x: Tensor) -> Tensor:
        x = self.dropout(x)
        return self.direct(x) + 0.3 * self.correction(self.hidden(x))


# No backbone ends in an activation: independent factors then add up in the latent, which is what
# discovery separates best.


def mlp(shape: Sequence[int]) -> nn.Module:
    return nn.Sequential(Standardise(shape), nn.Flatten(), MostlyLinear(math.prod(shape)), nn.BatchNorm1d(LATENT_SIZE))


def cnn(shape: Sequence[int]) -> nn.Module:
    """Strided convolutions down to at most 4 × 4, and at least two of them."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    halvings = max(1, math.ceil(math.log2(math.sqrt(height * width) / 4)))
    strides = [1] * (2 - halvings) + [2] * halvings
    for i, stride in enumerate(strides):
        outputs = max(16, 64 >> (len(strides) - 1 - i))
        layers += _convolution(channels, outputs, 5 if i == 0 and stride == 2 else 3, stride)
        channels, height, width = outputs, -(-height // stride), -(-width // stride)
    return nn.Sequential(
        Standardise(shape),
        ChannelsLast(),
        *layers,
        PixelsFirst(),
        nn.Flatten(),
        nn.Linear(channels * height * width, LATENT_SIZE, bias=False),
        nn.BatchNorm1d(LATENT_SIZE),
    )


def paper_cnn(shape: Sequence[int], outputs: int = LATENT_SIZE) -> nn.Module:
    """The paper's Table 2: four unstrided convolutions of 16 maps, then a linear layer."""
    channels, height, width = shape
    layers: list[nn.Module] = []
    for inputs in (channels, 16, 16, 16):
        layers += [nn.Conv2d(inputs, 16, 3, padding=1), nn.BatchNorm2d(16), nn.LeakyReLU(inplace=True)]
    return nn.Sequential(ChannelsLast(), *layers, nn.Flatten(), nn.Linear(16 * height * width, outputs))


BACKBONES: dict[str, Callable[[Sequence[int]], nn.Module]] = {
    "mlp": mlp,
    "cnn": cnn,
    "paper-cnn": paper_cnn,
    "identity": nn.Identity,
}


def build_backbone(
    name: str, shape: Sequence[int], x: Tensor | None = None, *, outputs: int = LATENT_SIZE
) -> nn.Module:
    """A new backbone for inputs of ``shape`` (one row's), with its scaling taken from ``x`` if given.

    ``outputs`` applies to ``paper-cnn``, whose imported checkpoints may have another width.
    """
    if name not in BACKBONES:
        raise ValueError(f"Unknown backbone {name!r}. Choose {', '.join(BACKBONES)}, or pass an nn.Module.")
    if name.endswith("cnn") and len(shape) != 3:
        raise ValueError(
            f"The {name} backbone takes images [N, channels, H, W], but each row has shape {list(shape)}. "
            "Use backbone='mlp'."
        )
    if name == "mlp" and x is not None and math.prod(shape) > MOST_FEATURES:
        raise ValueError(
            f"Rows have {math.prod(shape):,} features, and the limit is {MOST_FEATURES:,}. Reduce them first."
        )
    backbone = paper_cnn(shape, outputs) if name == "paper-cnn" else BACKBONES[name](shape)
    vars(backbone).update(builtin_name=name, input_shape=tuple(shape))  # lets a saved model rebuild it
    for module in backbone.modules():
        if isinstance(module, Standardise | MostlyLinear) and x is not None:
            module.adapt(x)
    return backbone.to(memory_format=torch.channels_last)


@torch.no_grad()
def latent_size(backbone: nn.Module, x: Tensor) -> int:
    """How many features ``backbone`` gives for each row of ``x``. Leaves it in evaluation mode."""
    try:
        latent = backbone.eval()(x)
    except RuntimeError as error:
        raise ValueError(f"The backbone cannot take a batch of shape {list(x.shape)}: {error}") from error
    if not isinstance(latent, Tensor) or latent.ndim < 2 or len(latent) != len(x):
        raise ValueError("The backbone must return one tensor [N, features] for a batch of N rows.")
    return latent[0].numel()
