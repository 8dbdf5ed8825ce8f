import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from excavate_cem import Capture
from excavate_cem.heads import head_after


def small(inplace=False):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 6), nn.ReLU(inplace), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 3))


def gradients(capture, x):
    batches = [capture.gradients(call, lambda logits: [logits[:, 1]])[0] for call in capture.calls(x)]
    return torch.cat([batch[capture.names[0]] for batch in batches])


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = nn.Embedding(9, 4), nn.GRU(4, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask):
        states = self.rnn(self.embed(input_ids).transpose(0, 1))[0].transpose(0, 1)
        return {"logits": self.out((states * attention_mask[..., None]).sum(1))}


def test_the_model_is_left_as_it_was():
    net = small()
    net[3].eval()
    net[4].weight.grad, net[0].bias.requires_grad = torch.ones(3, 6), False
    before, capture = copy.deepcopy(net.state_dict()), Capture(net, ["0", net[2]])
    assert list(capture.activations(torch.randn(7, 5))) == ["0", "2"]
    with torch.inference_mode():
        gradients(capture, torch.randn(7, 5))
    torch.testing.assert_close(net.state_dict(), before)
    assert [module.training for module in net] == [True, True, True, False, True]
    assert (net[0].weight.grad, net[0].weight.requires_grad, net[0].bias.requires_grad) == (None, True, False)
    assert net[4].weight.grad.eq(1).all()
    assert not any(module._forward_hooks for module in net)


@pytest.mark.parametrize("at_input", [False, True])
def test_in_place_layers_change_nothing(at_input):
    x = torch.randn(9, 5)
    plain, inplace = (Capture(small(flag), "1" if at_input else "0", at_input=at_input) for flag in (False, True))
    torch.testing.assert_close(inplace.activations(x), plain.activations(x))
    torch.testing.assert_close(gradients(inplace, x), gradients(plain, x))
    assert min(inplace.activations(x).popitem()[1].flatten()) < 0


@pytest.mark.parametrize("rows", [1, 11])
def test_every_form_of_examples_gives_the_same(rows):
    x, net = torch.randn(rows, 5), small()
    labelled, frozen = TensorDataset(x, torch.zeros(rows)), x.double().numpy()
    frozen.flags.writeable = False
    for form in (frozen, list(x), labelled, DataLoader(labelled, 4), DataLoader(x, 3), iter(x.split(2))):
        torch.testing.assert_close(Capture(net, "1", batch_size=3).activations(form)["1"], net[:2](x).detach())


def test_mappings_tuples_and_padding():
    net, ids = Tokens(), torch.randint(9, (3, 4))
    short = {"input_ids": ids, "attention_mask": torch.ones(3, 4)}
    padded = {name: nn.functional.pad(each, (0, 2)) for name, each in short.items()}
    capture = Capture(net, "rnn", pool="mean")
    torch.testing.assert_close(capture.activations(padded), capture.activations(short))
    torch.testing.assert_close(gradients(capture, padded), 4 * net.out.weight[1].detach().expand(3, 4))
    with pytest.raises(ValueError, match=r"'rnn' has shape \[4, 4\] for some examples and \[6, 4\]"):
        Capture(net, "rnn").activations(iter([short, padded]))


def test_a_layer_that_runs_twice_needs_its_call_named():
    relu = nn.ReLU()
    net, x = nn.Sequential(relu, nn.Linear(5, 2), relu), torch.randn(4, 5)
    with pytest.raises(ValueError, match="more than once"):
        Capture(net, relu).activations(x)
    assert torch.equal(Capture(net, "0@2").activations(x)["0@2"], net(x))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match=r"no layer 'embd'. Did you mean embed"):
        Capture(Tokens(), "embd")
    with pytest.raises(ValueError, match="NaN or infinite activations"):
        Capture(small(), "0").activations(np.full((2, 5), np.nan))
    with pytest.raises(ValueError, match=r"cannot take a batch of shape \[\[2, 4\]\]"):
        Capture(small(), "0").activations(torch.zeros(2, 4))
    net = small()
    net.forward = lambda x: (net[0](x), net[4](torch.ones(len(x), 6)))[1]
    with pytest.raises(ValueError, match="does not depend on layer '0'"):
        gradients(Capture(net, "0"), torch.randn(2, 5))


def test_a_model_is_cut_at_a_layer_that_everything_passes():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.branch = nn.Linear(5, 5), nn.Linear(5, 5)

        def forward(self, x):
            x = self.first(x)
            return x + self.branch(x)

    net, x = Residual(), torch.randn(3, 5)
    first, branch = Capture(net, ["first", "branch"]).layers
    assert torch.equal(head_after(net, first)(net.first(x)), net(x))
    with pytest.raises(ValueError, match="around 'branch'"):
        head_after(net, branch)
