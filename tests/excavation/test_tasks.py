import gzip
import struct

import numpy as np
import pytest

from excavate import InputError
from excavate.data.tasks import load_task


def write_mnist(folder, compress):
    """Each image is filled with its own row number, and test images start at 100."""
    folder.mkdir(parents=True, exist_ok=True)
    for part, first in (("train", 0), ("t10k", 100)):
        numbers = np.arange(first, first + 100, dtype=np.uint8)
        files = {
            f"{part}-images-idx3-ubyte": struct.pack(">4I", 0x803, 100, 2, 2) + numbers.repeat(4).tobytes(),
            f"{part}-labels-idx1-ubyte": struct.pack(">2I", 0x801, 100) + (numbers % 10).tobytes(),
        }
        for name, content in files.items():
            (folder / (name + ".gz" * compress)).write_bytes(gzip.compress(content) if compress else content)


@pytest.mark.parametrize(("layout", "compress"), [("MNIST/raw", True), ("MNIST/raw", False), (".", True)])
def test_mnist_add_is_as_published(tmp_path, layout, compress):
    write_mnist(tmp_path / layout, compress)
    task, used = load_task("mnist-add", tmp_path), []
    for split, size in ((task.train, 10_000), (task.validation, 2_000), (task.test, 10_000)):
        numbers = (split.x[:, :, 0, 0] * 255).round().astype(int)
        digits = numbers % 10
        assert (split.x.shape, digits.max()) == ((size, 2, 2, 2), 6)
        assert np.array_equal(split.y, digits.sum(1))
        assert np.array_equal(split.concepts, digits > 3)
        assert np.array_equal(split.bank.reshape(size, 2, 7).argmax(2), digits)
        used += set(numbers.flat)
    assert len(used) == len(set(used))


def test_missing_and_damaged_files_are_named(tmp_path):
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte.gz is missing. Download .* https://"):
        load_task("mnist-add", tmp_path)
    write_mnist(tmp_path, compress=True)
    path = tmp_path / "t10k-labels-idx1-ubyte.gz"
    for damaged in (path.read_bytes()[:-9], b"<html>", b"", gzip.compress(b"\0" * 20)):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"t10k-labels-idx1-ubyte.gz cannot be read"):
            load_task("mnist-add", tmp_path)
