"""Pretrained encoders from timm and Hugging Face. Each maps a prepared batch to one vector per row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_TOKENS = 512
_FEWEST_FOR_CONTRAST, _SETTLED_BATCHES = 8, 30
_CONTRAST = 2.5  # the usual recipes differ by 4 times or more


def load_transformer(name: str, auto_class: str = "AutoModel", **options: Any) -> Any:
    """Load a Hugging Face model with one of transformers' auto classes. No code is fetched from the Hub.

    Left to itself, transformers 5 swaps some layers for kernels that it downloads and runs once the model is on a GPU.
    """
    return _from_pretrained(name, auto_class, use_kernels=False, **options)


def load_processor(name: str, auto_class: str = "AutoTokenizer") -> Any:
    """Load what prepares a Hugging Face model's input."""
    return _from_pretrained(name, auto_class)


def _from_pretrained(name: str, auto_class: str, **options: Any) -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, auto_class).from_pretrained(name, trust_remote_code=False, **options)


class ImageEncoder(nn.Module):
    """Takes RGB images ``[N, 3, H, W]`` from 0 to 1, and gives a timm model's pooled features.

    Args:
        options: Override the model's own ``input_size``, ``crop_pct``, ``mean`` and ``std``. With
            ``num_classes``, its logits are the features. With ``assumed``, those options are a guess at how an
            imported ResNet was trained, and images are checked against it.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, *, pretrained: bool = True, **options: Any) -> None:
        import timm

        super().__init__()
        self.name, self.options = name, options
        self._has_checked_contrast = False
        self.net = timm.create_model(name, pretrained=pretrained, num_classes=options.get("num_classes", 0))
        self.config = timm.data.resolve_model_data_config(self.net) | options
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.config[key])[:, None, None], persistent=False)
        self.to(memory_format=torch.channels_last).eval()

    def forward(self, images: Tensor) -> Tensor:
        size = tuple(self.config["input_size"][1:])
        if self.options.get("assumed"):
            self._check_assumptions(images, size)
        if images.shape[2:] != size:
            images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        return self.net(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

    @torch.no_grad()
    def _check_assumptions(self, images: Tensor, size: tuple[int, ...]) -> None:
        low, high = map(float, images.aminmax())
        fault = None
        if images.shape[2:] != size:
            fault = f"these images have {list(images.shape[2:])} pixels"
        elif low < 0 or high > 1:
            fault = f"these images run from {low:.3g} to {high:.3g}, and would be normalised twice"
        elif not self._has_checked_contrast and len(images) >= _FEWEST_FOR_CONTRAST:
            # The first batch norm remembers the variance that it was trained on.
            first: Any = self.net
            ratios = first.conv1((images - self.mean) / self.std).var((0, 2, 3)) / first.bn1.running_var
            contrast = float(ratios.nanmedian().sqrt())
            if first.bn1.num_batches_tracked >= _SETTLED_BATCHES and not 1 / _CONTRAST <= contrast <= _CONTRAST:
                fault = f"it then sees {contrast:.2g} times the contrast that it was trained on"
            self._has_checked_contrast = fault is None
        if fault:
            raise ValueError(
                "The checkpoint does not record how its images were prepared. The usual way is 299 pixels and "
                f"(x - 0.5) / 2, but {fault}. State it: --preprocessing SIZE,MEAN,STD, or "
                "import_cem(path, preprocessing=Preprocessing(size, mean, std))."
            )


class TextEncoder(nn.Module):
    """Takes the output of ``tokenise``, and gives the mean of a Hugging Face model's last layer."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.tokeniser = load_processor(name)
        net = load_transformer(name, dtype=torch.float32)
        self.net = net.get_encoder() if net.config.is_encoder_decoder else net
        positions = getattr(net.config, "max_position_embeddings", _MOST_TOKENS)
        self.most_tokens = min(_MOST_TOKENS, self.tokeniser.model_max_length, positions)
        self.eval()

    def tokenise(self, texts: Sequence[str]) -> Tensor:
        """Token numbers ``[N, longest]``, padded with -1."""
        # No token is this long, so the cut changes nothing but the time that a huge text takes.
        heads = [text[: 100 * self.most_tokens] for text in texts]
        rows = self.tokeniser(heads, truncation=True, max_length=self.most_tokens)["input_ids"]
        return nn.utils.rnn.pad_sequence([torch.tensor(row or [0]) for row in rows], batch_first=True, padding_value=-1)

    def forward(self, tokens: Tensor) -> Tensor:
        present = tokens >= 0
        states = self.net(input_ids=tokens.clamp(min=0), attention_mask=present.long()).last_hidden_state
        return (states * present[..., None]).sum(1) / present.sum(1, keepdim=True)
