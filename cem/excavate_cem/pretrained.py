"""Pretrained encoders from timm and Hugging Face. Each maps a prepared batch to one vector per row."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_MOST_TOKENS = 512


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
            ``num_classes``, its logits are the features.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, name: str, *, pretrained: bool = True, **options: Any) -> None:
        import timm

        super().__init__()
        self.name, self.options = name, options
        self.net = timm.create_model(name, pretrained=pretrained, num_classes=options.get("num_classes", 0))
        self.config = timm.data.resolve_model_data_config(self.net) | options
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.config[key])[:, None, None], persistent=False)
        self.to(memory_format=torch.channels_last).eval()

    def forward(self, images: Tensor) -> Tensor:
        size = tuple(self.config["input_size"][1:])
        if images.shape[2:] != size:
            images = functional.interpolate(images, size, mode="bilinear", antialias=True)
        return self.net(((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last))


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
