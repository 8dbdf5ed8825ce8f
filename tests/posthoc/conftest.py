from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def linear():
    """Class 0 rises with feature 0 and falls with feature 1. Feature 2 does nothing."""
    net = nn.Sequential(nn.Identity(), nn.Linear(8, 2, bias=False))
    net[1].weight.data = torch.tensor([[1.0, -1, 0, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0, 0, 0]])

    def high(column, count=200):
        return torch.randn(count, 8) + 8 * (torch.arange(8) == column)

    concepts = {"up": high(0), "down": high(1), "idle": high(2)}
    return SimpleNamespace(net=net, high=high, concepts=concepts, random=torch.randn(400, 8), inputs=torch.randn(20, 8))


def effect_by_hooks(net, layer, concept, pool, inputs, logit=lambda output: output[:, 0]):
    """The documented effect, worked out with plain hooks and none of the product's code."""

    def run(x):
        seen = []

        def keep(_, __, output):
            tensor = output[0] if isinstance(output, tuple) else output
            seen.append(tensor.detach().requires_grad_())
            return (seen[0].clone(), *output[1:]) if isinstance(output, tuple) else seen[0].clone()

        with net.get_submodule(layer).register_forward_hook(keep):
            output = net(**x) if isinstance(x, dict) else net(*x) if isinstance(x, tuple) else net(x)
        return seen[0], output

    net.eval()
    tensor, output = run(inputs)
    values = logit(output)
    gradient = torch.autograd.grad(values.sum(), tensor)[0].reshape(len(values), -1).mean(0).double()
    own, others = (run(x)[0].detach().reshape(-1, len(gradient)).double() @ gradient for x in (concept, pool))
    return float((own.mean() - others.mean()) / others.std())


@pytest.fixture
def by_hooks():
    return effect_by_hooks


RED_NET = """
import torch
from torch import nn

def build():
    '''Class "red" is how much red there is, and "other" a constant.'''
    net = nn.Sequential(nn.Conv2d(3, 3, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    net[0].weight.data = (1.5 * torch.eye(3) - 0.5)[:, :, None, None].expand(3, 3, 4, 4) / 16
    net[0].bias.data.fill_(-0.1)
    net[4].weight.data, net[4].bias.data = torch.tensor([[0.0, 0, 0], [100, 0, 0]]), torch.tensor([3.0, 0])
    net.class_names = ["other", "red"]
    return net
"""


@pytest.fixture
def squares():
    """Images of a square on grey noise, and a network that looks for red."""
    names = {}
    exec(RED_NET, names)

    def draw(count, *channels):
        x = 0.4 + 0.2 * torch.rand(count, 3, 32, 32)
        for image in x:
            for channel, corner in zip(channels, torch.randperm(4).tolist(), strict=False):
                top, left = 16 * (corner // 2), 16 * (corner % 2)
                image[:, top : top + 16, left : left + 16] = torch.eye(3)[channel, :, None, None] * (
                    0.8 + 0.2 * torch.rand(())
                )
        return x

    def write(folder, images):
        folder.mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray((255 * image.permute(1, 2, 0).numpy()).astype(np.uint8)).save(folder / f"{number}.PNG")

    return SimpleNamespace(net=names["build"](), source=RED_NET, draw=draw, write=write)
