"""The TCAV paper's caption experiment: digits with a written caption that is wrong more and more often.

Usage: python examples/captions.py FOLDER_WITH_MNIST [saliency.png]
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional

from excavate.data.mnist import read_mnist
from excavate.posthoc import tcav
from excavate_cem import Batches, Schedule, train

DIGITS, WORDS, BAND = (3, 5, 8), ("three", "five", "eight"), 12


def written(word):
    band = Image.new("L", (28, BAND))
    ImageDraw.Draw(band).text((1, 0), word, 255)
    return torch.tensor(np.array(band)) / 255


def with_captions(images, captions):
    """The caption numbered -1 is blank."""
    return torch.cat([images, torch.stack([*map(written, WORDS), written("")])[captions, None]], 2)


def trained(x, y, seed):
    torch.manual_seed(seed)
    convolutions = nn.Conv2d(1, 8, 5, 2, 2), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.ReLU()
    net = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(16 * 10 * 7, 32), nn.ReLU(), nn.Linear(32, len(DIGITS)))
    batches = Batches([x, y], 64, x.device, shuffle=True)
    train(net, batches, lambda net, x, y: functional.cross_entropy(net(x), y), Schedule(4, 64, 3e-3, one_cycle=True))
    return net


def main(data, picture=None, noises=(0, 0.1, 0.3, 1), seed=0):
    images, digits = read_mnist(data, "t10k")
    wanted = np.isin(digits, DIGITS)
    images, y = torch.tensor(images[wanted, None]) / 255, torch.tensor(np.searchsorted(DIGITS, digits[wanted]))
    fit, test, results, maps = slice(1800), slice(1800, None), {}, []
    print("noise  caption-free accuracy  image: score, effect  caption: score, effect  saliency on the caption")
    for noise in noises:
        torch.manual_seed(seed)
        anything = torch.randint(len(DIGITS), y.shape)
        x = with_captions(images, anything.where(torch.rand(len(y)) < noise, y))
        net = trained(x[fit], y[fit], seed)
        accuracy = float((net(with_captions(images, torch.full_like(y, -1))[test]).argmax(1) == y[test]).float().mean())
        # In the pool, images and captions are unrelated. A concept fixes one of the two.
        mixed, rows = with_captions(images, anything)[test], []
        for target in range(len(DIGITS)):
            concepts = {
                "image": mixed[:500][y[test][:500] == target],
                "caption": mixed[:500][anything[test][:500] == target],
            }
            frame = tcav(net, "3", concepts, mixed[500:], x[test][y[test] == target], target, seed=seed).to_frame()
            rows.append(frame.set_index("concept").loc[list(concepts), ["score", "effect"]].to_numpy())
        inputs = x[test].clone().requires_grad_()
        saliency = torch.autograd.grad(net(inputs).gather(1, y[test, None]).sum(), inputs)[0].abs()
        on_caption, scores = float(saliency[:, :, -BAND:].sum() / saliency.sum()), np.mean(rows, 0)
        results[noise] = accuracy, *scores[:, 1]
        maps.append(torch.cat([inputs[0, 0].detach(), *(each[0] / each.max() for each in saliency[:3])], 1))
        print(
            f"{noise:5.1f}  {accuracy:21.2f}",
            *(f"{score:13.2f} {effect:+7.2f}" for score, effect in scores),
            f"{on_caption:24.0%}",
        )
    if picture:
        Image.fromarray((255 * torch.cat(maps)).byte().numpy().repeat(3, 0).repeat(3, 1)).save(picture)
    return results


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
