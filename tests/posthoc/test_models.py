"""Models as people write them: each gives the effect of plain hooks, or a refusal that names the way out."""

import copy
from collections import namedtuple
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from excavate import DataWarning, InputError
from excavate.posthoc import ace, audit, completeness, discover_concepts, tcav
from excavate_cem import Capture


def mlp(outputs=3):
    return nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, outputs))


@pytest.fixture
def rows():
    return torch.randn(40, 10) + 1, torch.randn(80, 10), torch.randn(20, 10)


class Net(nn.Module):
    """Its forward is any function of itself and its input."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.function = forward
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def effect(net, layer, examples, target=0, **options):
    concept, pool, inputs = examples
    return tcav(net, layer, {"c": concept}, pool, inputs, target, runs=2, **options).findings[0].effect


@dataclass
class Scores:
    hidden: torch.Tensor
    scores: torch.Tensor


@pytest.mark.parametrize(
    "pack",
    [
        lambda hidden, logits: (hidden, logits),
        lambda hidden, logits: [logits, hidden],
        lambda hidden, logits: {"embedding": hidden, "out": logits},
        lambda hidden, logits: (logits.softmax(1), logits, logits.argmax(1)),
        lambda hidden, logits: (logits.mean(), {"both": (hidden[:, :3], logits)}),
        namedtuple("Output", "features scores"),
        Scores,
    ],
)
def test_the_logits_are_found_among_other_outputs(by_hooks, rows, pack):
    body = mlp()
    net = Net(lambda net, x: pack(hidden := net.body[:4](x), net.body[4](hidden)), body=body)
    assert effect(net, "body.1", rows) == pytest.approx(by_hooks(body, "1", *rows), abs=1e-4)


def test_two_heads_need_one_named(by_hooks, rows):
    body = mlp()
    net = Net(lambda net, x: (net.other(h := net.body[:4](x)), net.body[4](h)), body=body, other=nn.Linear(16, 5))
    with pytest.raises(InputError, match="logits="):
        effect(net, "body.1", rows)
    for named in (1, -1, lambda output: output[1]):
        assert effect(net, "body.1", rows, logits=named) == pytest.approx(by_hooks(body, "1", *rows), abs=1e-4)
    with pytest.raises(InputError, match="no output 'scores'"):
        effect(net, "body.1", rows, logits="scores")


@pytest.mark.parametrize("shaped", [lambda x: x, torch.flatten, torch.squeeze])
def test_one_output_is_class_1_or_a_regressor(by_hooks, rows, shaped):
    body = mlp(1)
    net, expected = Net(lambda net, x: shaped(net.body(x)), body=body), by_hooks(body, "1", *rows)
    assert effect(net, "body.1", rows, 1, batch_size=13) == pytest.approx(expected, abs=1e-4)
    assert effect(net, "body.1", rows, None) == pytest.approx(expected, abs=1e-4)
    with pytest.warns(DataWarning, match="its negative"):
        assert effect(net, "body.1", rows, 0) == pytest.approx(-expected, abs=1e-4)


def test_audits_of_one_output(linear):
    linear.net[1] = nn.Linear(8, 1)
    linear.net[1].weight.data = torch.eye(8)[:1]
    given = linear.net, "0", linear.concepts, linear.random, linear.inputs
    result = audit(*given, [0, 1], expect=["up matters for yes", "up matters for no"], class_names={0: "no", 1: "yes"})
    assert [each.outcome for each in result.verdicts] == ["pass", "fail"]
    assert audit(*given, expect="up matters for price", class_names={0: "price"}).outcome == "pass"
    with pytest.raises(InputError, match="leave target out"), pytest.warns(DataWarning):
        audit(*given, 0, expect="up matters for price", class_names={0: "price"})


@pytest.mark.parametrize("end", [nn.Identity(), nn.Sigmoid()])
def test_ace_evaluates_a_model_with_one_output(squares, end):
    head = nn.Linear(3, 1)
    head.weight.data, head.bias.data = torch.tensor([[100.0, 0, 0]]), torch.tensor([-3.0])
    net = nn.Sequential(*squares.net[:4], head, end)
    result = ace(net, "1", squares.draw(16, 0, 2), squares.draw(12, 1), 1, clusters=3, mode="fast")
    scores = result.evaluate(torch.cat([squares.draw(6, 0, 2), squares.draw(3, 1)]), counts=[0, 1])
    assert (scores["right"], scores["destroying"]["importance"]) == (6, [1, 0])


class Sided(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, x, side=None):
        return self.body(x if side is None else x + side.view(len(x), -1))


def loaders(examples):
    return [DataLoader(TensorDataset(*each), 16) for each in examples]


def test_a_loaders_optional_input_is_fed_and_its_label_is_not(by_hooks, rows):
    net, pairs = Sided(), [(torch.randn_like(x), x) for x in rows]
    labelled = [(*pair, torch.ones(len(pair[0]))) for pair in pairs]
    assert effect(net, "body.1", loaders(labelled)) == pytest.approx(by_hooks(net, "body.1", *pairs), abs=1e-4)


def test_what_could_be_a_label_or_an_input_needs_saying(by_hooks, rows):
    net, pairs = Sided(), [(x, torch.randint(3, (len(x),))) for x in rows]
    with pytest.raises(InputError, match="n_inputs=1 if it is a label"):
        effect(net, "body.1", loaders(pairs))
    for count, given in ((1, rows), (2, pairs)):
        expected = by_hooks(net, "body.1", *given)
        assert effect(net, "body.1", loaders(pairs), n_inputs=count) == pytest.approx(expected, abs=1e-4)


def test_a_label_that_the_optional_argument_cannot_take_is_a_label(by_hooks, rows):
    class Masked(Sided):
        def forward(self, x, mask=None):
            return self.body(x if mask is None else x * mask)

    net, pairs = Masked(), [(x, torch.randint(3, (len(x),))) for x in rows]
    assert effect(net, "body.1", loaders(pairs)) == pytest.approx(by_hooks(net, "body.1", *rows), abs=1e-4)


def recurrent(net, x, reads):
    if "packed" in reads:
        x = pack_padded_sequence(x, (x[..., 0] != 0).sum(1), batch_first=True, enforce_sorted=False)
    output, (state, _) = net.lstm(x)
    if "state" in reads:
        return net.head(state[-1])
    if "packed" in reads:
        output, lengths = pad_packed_sequence(output, batch_first=True)
        return net.head(output[torch.arange(len(output)), lengths - 1])
    return net.head(output[:, -1])


@pytest.mark.parametrize("reads", ["output", "state", "packed state", "packed output"])
@pytest.mark.parametrize("n_inputs", [1, 2, 20])
def test_an_lstm_is_read_where_its_head_reads_it(reads, n_inputs):
    net = Net(lambda net, x: recurrent(net, x, reads), lstm=nn.LSTM(4, 8, 2, batch_first=True), head=nn.Linear(8, 2))
    concept, pool, inputs = torch.randn(40, 6, 4) + 1, torch.randn(80, 6, 4), torch.randn(n_inputs, 6, 4)
    for x in (concept, pool, inputs):
        x[::2, 4:] = 0
    result = tcav(net, "lstm", {"c": concept}, pool, inputs, 0, pool="mean", runs=2)
    assert result.findings[0].effect == pytest.approx(result.findings[0].logit_shift, abs=1e-4)  # the head is linear
    assert len(result.cavs["c", "lstm"]) == 8


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_transformer_encoder_with_padding(batch_first):
    def forward(net, ids):
        turned = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
        return net.head(turned(net.encoder(turned(net.embed(ids)), src_key_padding_mask=ids == 0))[:, 0])

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first), 2)
    net = Net(forward, embed=nn.Embedding(30, 16), encoder=encoder, head=nn.Linear(16, 2))
    concept, pool, inputs = (torch.randint(2, 30, (count, 10)) for count in (40, 80, 10))  # as many inputs as tokens
    concept[:, :3], concept[::2, 6:], pool[::2, 7:] = 1, 0, 0
    result = tcav(net, "encoder.layers.1", {"c": concept}, pool, inputs, 0, pool="mean", runs=2)
    assert result.findings[0].effect == pytest.approx(result.findings[0].logit_shift, rel=1e-3)
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("frames_first", [False, True])
def test_frames_that_are_folded_into_the_batch(frames_first):
    def forward(net, x):
        if frames_first:
            return net.head(net.frame(x.transpose(0, 1).flatten(0, 1)).view(5, len(x), 6).mean(0))
        return net.head(net.frame(x.flatten(0, 1)).view(len(x), 5, 6).mean(1))

    net, x = Net(forward, frame=nn.Linear(4, 6), head=nn.Linear(6, 2)), torch.randn(7, 5, 4)
    torch.testing.assert_close(
        Capture(net, "frame", pool="mean").activations(x)["frame"], net.frame(x).mean(1).detach()
    )


def test_a_layer_with_no_sign_of_its_feature_axis_is_refused():
    net, x = nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)), torch.randn(5, 3, 4)
    with pytest.raises(ValueError, match="pool='channels-first' or 'channels-last'"):
        Capture(net, "0", pool="mean").activations(x)
    torch.testing.assert_close(Capture(net, "0", pool="channels-first").activations(x)["0"], x.tanh().mean(2))


def test_the_activation_after_a_one_dimensional_convolution_keeps_its_channels():
    net = nn.Sequential(nn.Identity(), nn.Conv1d(2, 6, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2))
    x = torch.randn(6, 2, 8)
    found = Capture(net, ["0", "2"], pool="mean").activations(x)
    torch.testing.assert_close(found, {"0": x.mean(2), "2": net[:3](x).mean(2).detach()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision(by_hooks, rows, dtype):
    net = mlp()
    expected = pytest.approx(by_hooks(net, "1", *rows), abs=0.03)
    with torch.autocast("cpu", dtype):
        assert effect(net, "1", rows) == expected
        assert torch.is_autocast_enabled("cpu")
    assert effect(copy.deepcopy(net).to(dtype), "1", rows) == expected


def test_wrapped_models(by_hooks, rows, tmp_path):
    net = Net(lambda net, x: net.body(x), body=mlp())
    expected = pytest.approx(by_hooks(net, "body.1", *rows), abs=1e-4)
    compiled = torch.compile(net, backend="aot_eager")
    compiled(rows[0])
    for layer in ("body.1", "_orig_mod.body.1", net.body[1]):
        assert effect(compiled, layer, rows) == expected
    checkpointed = Net(lambda net, x: checkpoint(net.body[2:], net.body[:2](x), use_reentrant=False), body=net.body)
    assert effect(checkpointed, "body.1", rows) == expected
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        for layer in ("body.1", "module.body.1"):
            assert effect(nn.parallel.DistributedDataParallel(net), layer, rows) == expected
    finally:
        torch.distributed.destroy_process_group()


def test_completeness_finds_channels_that_come_last():
    x, linear = torch.randn(60, 5, 5, 5), nn.Linear(5, 3, bias=False)
    head = Net(lambda net, x: net.linear(x.mean((1, 2))), linear=linear)
    assert completeness(x, head, None, linear.weight.detach()).score == pytest.approx(1, abs=1e-3)
    assert discover_concepts(x[:, :4, :3], head, None, 2).vectors.shape == (2, 5)


@pytest.mark.parametrize(("outputs", "end"), [(3, nn.Softmax(1)), (3, nn.Sigmoid()), (1, nn.Sigmoid())])
def test_probabilities_are_traced_back_to_their_logits(by_hooks, rows, outputs, end):
    body = mlp(outputs)
    body[4].weight.data *= 300  # so confident that the probabilities have no gradient left
    net, expected = nn.Sequential(*body, end), by_hooks(body, "1", *rows, lambda output: output[:, -1])
    assert effect(net, "1", rows, max(outputs - 1, 1), batch_size=1) == pytest.approx(expected, abs=1e-4)
    features, vectors = body[:4](rows[1]).detach(), torch.randn(4, 16)
    scores = [completeness(features, head, None, vectors).score for head in (net[4:], body[4])]
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_a_loader_of_mappings_may_hold_a_label(by_hooks, rows):
    net, labelled = mlp(), [[{"x": row, "label": 1} for row in x] for x in rows]
    assert effect(net, "1", labelled) == pytest.approx(by_hooks(net, "1", *rows), abs=1e-4)


def test_ace_refuses_images_with_their_channels_last(squares):
    net = Net(lambda net, x: net.body(x.permute(0, 3, 1, 2)), body=squares.net)
    with pytest.raises(InputError, match="channels first"):
        ace(net, "body.1", squares.draw(8, 0).permute(0, 2, 3, 1), None, 1)


def test_ace_keeps_a_column_whose_values_fall_into_many_clusters(linear):
    result = ace(linear.net, "0", linear.high(0, 60) * (1 + 4 * torch.eye(8)[0]), linear.random, 0)
    assert {int(result.cut.units[number, 2]) for number in result.concepts[0].members} == {0}


@pytest.mark.parametrize(
    "unseen", [torch.vmap(lambda row: row[None].tanh()[0]), lambda x: (torch.eye(16).to_sparse() @ x.T).T]
)
def test_a_step_that_cannot_be_traced_changes_no_effect(by_hooks, rows, unseen):
    net = Net(lambda net, x: net.body[2:](unseen(net.body[:2](x))), body=mlp())
    assert effect(net, "body.1", rows) == pytest.approx(by_hooks(net, "body.1", *rows), abs=1e-4)
