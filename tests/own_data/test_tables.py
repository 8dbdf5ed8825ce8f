import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from excavate import InputError
from excavate.data.numbers import Notation, Numbers
from excavate.data.own import TableOptions, load_table_task
from excavate.data.splits import Part, assign_parts
from excavate.data.tables import read_table
from excavate.encoders.columns import Columns

ROLES = {"label": "total", "concepts": ["a high", "b high"], "bank": ["a", "b"]}


def read(path, **options):
    return load_table_task(TableOptions(table=path, **ROLES | options), 0)


def as_numbers(column, decimal):
    return Numbers().values(column.rename("a"), Notation(column.to_frame("a"), decimal))


def essence(task):
    encoder = Columns.of(task.train.x)
    parts = [(encoder.read(s.x, "X"), np.char.lower(s.y), s.concepts, s.bank) for s in (task.train, task.test)]
    return [np.asarray(array) for part in parts for array in part] + [task.held_out]


def excel(frame, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame([["About this file"]]).to_excel(book, sheet_name="Notes", header=False, index=False)
        frame.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=1)
        book.sheets["Data"]["A1"] = "Measurements, 2026"


def untidy(frame, path):
    frame = frame.rename(columns=lambda name: f" {name.upper()} ")
    for name in (" SITE ", " A HIGH ", " TOTAL "):
        frame.loc[::2, name] = frame[name].str.upper() + " "
    lines = frame.to_csv(index=False, na_rep="N/A").splitlines()
    lines = ["Report, final", "", *lines[:9], ",,,", lines[0], *lines[9:], "", "Source: the lab"]
    path.write_text("\r\n".join(line + ",," for line in lines), encoding="utf-8-sig", newline="")


def typed(frame):
    return frame.assign(**{name: frame[name].map({"yes": True, "no": False}) for name in ROLES["concepts"]})


WRITERS = {
    "tabs.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "continental.CSV": lambda frame, path: frame.to_csv(path, sep=";", decimal=",", index=False),
    "with-index.csv": lambda frame, path: frame.to_csv(path),
    "untidy.csv": untidy,
    "records.json": lambda frame, path: typed(frame).to_json(path, orient="records", indent=1),
    "columns.json": lambda frame, path: frame.to_json(path),
    "split.json": lambda frame, path: frame.to_json(path, orient="split"),
    "lines.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "typed.parquet": lambda frame, path: typed(frame).astype({"site": "category"}).to_parquet(path),
    "book.xlsx": lambda frame, path: excel(typed(frame), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_form_of_a_table_gives_the_same_task(frame, tmp_path, name):
    frame.to_csv(tmp_path / "clean.csv", index=False)
    WRITERS[name](frame, tmp_path / name)
    for found, expected in zip(essence(read(tmp_path / name)), essence(read(tmp_path / "clean.csv")), strict=True):
        assert_array_equal(found, expected)


def test_what_becomes_a_feature(frame, tmp_path):
    frame = frame.assign(patientId=frame.index // 3, serial=frame.index * 7 + 1000, fold="train", note=frame.id + " ok")
    frame.loc[5, "total"] = None
    frame.to_csv(tmp_path / "t.csv", index=False)
    task = read(tmp_path / "t.csv", ignore=["m1*"])
    assert list(task.train.x) == ["m0", *(f"m{j}" for j in range(2, 10)), "site"]
    assert task.bank_names == [f"{factor} = {value}" for factor in "ab" for value in "wxyz"]
    assert "row 7" in task.notes[0]
    encoder = Columns.of(task.train.x)
    assert {"m3 is empty", "site = Zürich"} < set(encoder.names)
    assert_array_equal(np.isnan(task.train.concepts[:, 0]), frame["a high"].isna()[task.train.x.index - 2])


def test_last_rows_with_only_their_input_are_not_taken_for_notes(tmp_path):
    (tmp_path / "t.csv").write_text("text,a,b\none,1,0\ntwo,0,1\nthree,1,1\nfour,,\n\nSource: the lab,,\n")
    assert read_table(tmp_path / "t.csv", ["text"]).cells.text.tolist() == ["one", "two", "three", "four"]


def test_arrays_of_an_npz_file(tmp_path):
    random = np.random.default_rng(0)
    x, c = random.normal(size=(100, 5)).astype(np.float32), random.choice([0, 1, np.nan], (100, 2))
    np.savez(tmp_path / "t.npz", X=x, y=np.arange(100) % 2, C=c, split=np.repeat(["train", "test"], 50))
    task = read(tmp_path / "t.npz", label="y", concepts=["C"], bank=[], split_column="split")
    assert torch.equal(Columns.of(task.train.x).read(task.test.x, "X"), torch.from_numpy(x[50:]))
    assert_array_equal(task.test.concepts, c[50:])


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1,234.5", "12", "n/a"], None, [1234.5, 12, np.nan]),
        (["1.234,5", "-0,25"], None, [1234.5, -0.25]),
        (["1.234", "5"], ",", [1234, 5]),
        (["1,234", "5"], ".", [1234, 5]),
        (["12%", "0.5 %"], None, [0.12, 0.005]),
        (["$1 200.00", "(3.5)", "\N{MINUS SIGN}1e+2"], None, [1200, -3.5, -100]),
        (["Yes", "FALSE"], None, [1, 0]),
    ],
)
def test_numbers_as_spreadsheets_show_them(cells, decimal, expected):
    assert_allclose(as_numbers(pd.Series(cells, dtype="str"), decimal), expected)


def test_an_ambiguous_comma_is_not_guessed():
    with pytest.raises(InputError, match="--decimal"):
        as_numbers(pd.Series(["1,234", "5"], dtype="str"), None)


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (None, {"label": "totl"}, "no column 'totl'. Did you mean 'total'"),
        (None, {"bank": ["a high"]}, "two parts to play"),
        (None, {"concepts": ["m0"]}, "Threshold scores"),
        (None, {"split_column": "site"}, "Row 2, column 'site'.*train, validation"),
        (None, {"group_column": "site", "ignore": ["*"]}, "No column is left"),
        (("m2", "12 kg"), {}, "Row 42, column 'm2' is '12 kg'"),
        (("m2", "inf"), {}, "Row 42, column 'm2'.*infinite"),
        (("b high", "yse"), {}, "Row 42, column 'b high' is 'yse'"),
    ],
)
def test_a_mistake_is_named_with_its_row(frame, tmp_path, cell, options, message):
    frame = frame.astype(object)
    if cell:
        frame.loc[40, cell[0]] = cell[1]
    frame.to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "t.csv", **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", b"", "no rows"),
        ("t.csv", b"total,a\n", "no rows"),
        ("t.csv", "total,Zürich\n1,2".encode("cp1252"), "--encoding"),
        ("t.csv", "total,a\n1,2".encode("utf-16-le"), "--encoding"),
        ("t.csv", b"total,a,a\n1,2,3", "Two columns"),
        ("t.csv", b"total,a\n1,2\n1,2,3", "Row 3 has more cells"),
        ("t.jsonl", b'{"a": 1}\n{"a": 2}\n{"a"', "line 3"),
        ("t.json", b"[1, 2]", "list of objects"),
        *((f"t.{suffix}", b"not this", "Cannot read") for suffix in ("xlsx", "parquet", "npz", "doc")),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read(tmp_path / name)


@pytest.mark.parametrize("seed", range(8))
def test_splits_are_stratified_and_keep_groups_whole(seed):
    random = np.random.default_rng(seed)
    groups = random.integers(400, size=2000)
    classes = random.choice(4, 400, p=[0.6, 0.25, 0.1, 0.05])[groups]
    parts = assign_parts(classes, groups, seed)
    assert set(parts) == {Part.TRAIN, Part.HELD_OUT, Part.TEST}
    assert pd.Series(parts).groupby(groups).nunique().max() == 1
    assert_allclose(pd.Series(parts == Part.TEST).groupby(classes).mean(), 0.2, atol=0.1)


def test_a_group_across_the_users_split_is_refused(frame, tmp_path):
    frame.assign(split=["train", "test"] * 600, ward=frame.index // 2).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(InputError, match="two sides"):
        read(tmp_path / "t.csv", split_column="split", group_column="ward")
