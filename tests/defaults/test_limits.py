"""Input past a limit is refused before it is read, and what is printed is safe and whole."""

import io
import subprocess
import sys
import zipfile

import numpy as np
import pandas as pd
import pyarrow
import pytest
from PIL import Image
from pyarrow import parquet

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
from excavate.cli import main
for sys.argv[1:] in [line.split() for line in sys.argv[1:]]:
    try:
        main()
    except SystemExit as ended:
        print(ended.code)
"""


def huge_parquet(path):
    part = pyarrow.table({name: np.zeros(1_000_000, np.int64) for name in ("kind", *"abcdefghijklmnopqrst")})
    with parquet.ParquetWriter(path, part.schema, write_statistics=False) as writer:
        for _ in range(24):
            writer.write_table(part)


def huge_npz(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f8", "fortran_order": False, "shape": (10**7, 51)})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("x.npy", header.getvalue())


def huge_sheet(path):
    import openpyxl

    book = openpyxl.Workbook()
    book.active["A1"], book.active["XFD1048576"] = "kind", "stray"
    book.save(path)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_tables_and_pictures_past_a_limit_are_refused_under_a_memory_cap(tmp_path, plain_environment):
    huge_parquet(tmp_path / "t.parquet")
    huge_npz(tmp_path / "t.npz")
    huge_sheet(tmp_path / "t.xlsx")
    (tmp_path / "t.csv").write_text(",".join(["kind", *map(str, range(5000))]) + "\n1" * 100_001)
    (tmp_path / "t.jsonl").write_text("".join(f'{{"kind": 1, "c{i}": 1}}\n' for i in range(23_000)))
    Image.new("1", (12_000, 12_000)).save(tmp_path / "huge.png")
    pd.DataFrame({"file": "huge.png", "kind": np.arange(40) % 2}).to_csv(tmp_path / "photos.csv", index=False)
    lines = [f"--table t.{suffix} --label kind" for suffix in ("parquet", "npz", "xlsx", "csv", "jsonl")]
    lines.append("--table photos.csv --label kind --image-column file")
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, *lines], cwd=tmp_path, env=plain_environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["2"] * 6, done.stderr
    assert ["the limit is" in line for line in done.stderr.splitlines()] == [True] * 6, done.stderr


def test_a_large_photograph_is_read_without_a_warning(quick, tmp_path, recwarn):
    Image.new("L", (12_000, 9000), 90).save(tmp_path / "phone.jpg")
    quick(epochs=1, max_concepts=0, backbone="cnn").fit([tmp_path / "phone.jpg"] * 20, np.arange(20) % 2)
    assert not [each for each in recwarn if each.category is Image.DecompressionBombWarning]


def test_names_neither_steer_the_terminal_nor_are_cut(fit, refusal, factors):
    x, y, concepts, _ = factors(600, 1)
    names = [f"\x1b[2J{'a very long name ' * 8}{end}" for end in ("one", "two")]
    frame = pd.DataFrame(x).add_prefix("m").join(concepts.set_axis(names, axis=1)).assign(kind=y)
    run = fit(frame.assign(**{"\x1b[31m id": range(600)}), "--concepts", "*long*", "--max-concepts", 8)
    assert "\x1b" not in run.said + run.printed + refusal(frame, "--features", "\x1b[0mx")
    assert all(name[1:] in run.printed for name in names)
