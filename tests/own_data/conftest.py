import numpy as np
import pandas as pd
import pytest
import torch


def _frame(rows=1200, seed=0):
    """Two hidden factors of four values, of which we are told only whether each is high. The label is their sum."""
    random = np.random.default_rng(seed)
    values = random.integers(4, size=(rows, 2))
    x = (values[:, :, None] == np.arange(4)).reshape(rows, 8) @ np.random.default_rng(0).normal(size=(8, 12))
    frame = pd.DataFrame((x + 0.4 * random.normal(size=x.shape)).round(4), columns=[f"m{j}" for j in range(12)])
    frame.insert(0, "id", [f"s{i}" for i in range(rows)])
    frame["site"] = random.choice(["North", "South", "Zürich"], rows)
    frame["a high"], frame["b high"] = (np.where(column > 1, "yes", "no") for column in values.T)
    frame["a"], frame["b"] = (np.array(list("wxyz"))[column] for column in values.T)
    frame["total"] = [f"sum {total}" for total in values.sum(1)]
    frame.loc[::7, "a high"] = None
    frame.loc[::11, "m3"] = np.nan
    return frame


@pytest.fixture
def frame():
    return _frame()


@pytest.fixture(scope="session")
def roles():
    return ["--label", "total", "--concepts", "a high,b high", "--bank", "a,b", "--epochs", "8", "--device", "cpu"]


@pytest.fixture(scope="session")
def run(tmp_path_factory, command, roles):
    """A finished run, beside its table."""
    folder = tmp_path_factory.mktemp("table run")
    _frame().to_csv(folder / "table.csv", index=False)
    status, _, errors = command("--table", folder / "table.csv", *roles, "--out", folder / "run")
    assert status == 0, errors
    return folder / "run"


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    """A small timm model with random weights, so that nothing is downloaded."""
    import timm
    from timm.models._hub import save_for_hf

    folder = tmp_path_factory.mktemp("timm")
    torch.manual_seed(0)
    net = timm.create_model("resnet10t", pretrained_cfg_overlay={"input_size": (3, 32, 32)})
    save_for_hf(net, folder, safe_serialization=True)
    return f"local-dir:{folder}"


WORDS = ["red", "green", "blue", "pink", "big", "small", "cat", "dog", "the", "a"]


@pytest.fixture(scope="session")
def tokeniser(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("vocabulary")
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    inputs = ["input_ids", "attention_mask"]
    return transformers.BertTokenizerFast.from_pretrained(folder, model_max_length=16, model_input_names=inputs)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory, tokeniser):
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    net = transformers.BertModel(transformers.BertConfig(vocab_size=len(tokeniser), **sizes))
    # Each token gets a direction of its own. Random ones would make some words look alike.
    net.embeddings.word_embeddings.weight.data = torch.eye(len(tokeniser), 32)
    net.save_pretrained(folder)
    tokeniser.save_pretrained(folder)
    return str(folder)
