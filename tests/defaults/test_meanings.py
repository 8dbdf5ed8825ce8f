"""A column means one thing from training to prediction, and every row is accounted for."""

import json

import numpy as np
import pandas as pd
import pytest

from excavate import InputError, load


def by_code(codes, rows=400, name="code"):
    """A table whose label is every other code, beside a column of noise."""
    random = np.random.default_rng(0)
    chosen = random.integers(len(codes), size=rows)
    columns = {name: np.array(codes)[chosen], "x": random.normal(size=rows).round(3)}
    return pd.DataFrame(columns | {"kind": np.array(["even", "odd"])[chosen % 2]})


def test_a_price_is_read_at_prediction_as_it_was_in_training(fit, tables, saved):
    run = fit(tables / "decimal.csv", "--decimal", ",")
    assert run.predict(tables / "decimal-new.csv").prediction.tolist() == ["dear", "dear"]
    assert run.predict(saved("price,weight\n8500.5,2.5\n1100.25,3\n")).prediction.tolist() == ["dear", "cheap"]
    assert load(run.folder).predict(pd.DataFrame({"weight": ["2"], "price": ["8.500"]})).tolist() == ["dear"]
    ended = run.command("predict", run.folder, "--table", saved("price,weight\n8.500,2.5\n"))
    assert (ended.status, "'price'" in ended.err, "--decimal" in ended.err) == (2, True, True)


@pytest.mark.parametrize(("suffix", "separator"), [("csv", ";"), ("tsv", "\t")])
def test_points_that_may_mark_thousands_are_asked_about(fit, refusal, saved, suffix, separator):
    path = saved(by_code(["1.234", "12.000", "950"]).drop(columns="x"), suffix, sep=separator)
    assert "--decimal" in refusal(path)
    assert fit(path, "--decimal", ",", "--epochs", 1).columns[0]["median"] == 1234


@pytest.mark.parametrize(
    "codes",
    [
        ["N", "F"],
        ["f", "n", "y", "t"],
        ["+", "-"],
        ["AA", "Aa", "aa"],
        ["none", "unknown", "yes", "no"],
        [*map(str, range(1, 23)), "X", "Y"],
        [*(str(90210 + 7 * i) for i in range(35)), "02134-1234", "10001-0001"],
    ],
)
def test_distinct_values_stay_distinct(fit, codes):
    assert fit(by_code(codes, 800), "--features", "code,x").accuracy == 1


def test_the_tables_of_codes(fit, tables):
    assert fit(tables / "near-far.csv", "--features", "range,x").accuracy == 1
    assert len(fit(tables / "chromosomes.csv", "--epochs", 1).columns[-1]["categories"]) == 24


def test_many_categories_each_get_a_feature(fit):
    assert fit(by_code([f"town {i} x" for i in range(150)], 4000)).accuracy > 0.99


def test_codes_that_are_equal_as_numbers_are_refused_until_it_is_said_what_they_are(fit, refusal):
    frame = by_code(["250", "250.0", "250.00", "401"])
    assert "'code' has both '250" in refusal(frame)
    assert fit(frame, "--categories", "code").accuracy == 1
    assert "median" in fit(frame, "--numbers", "code", "--epochs", 1).columns[0]


def test_yes_is_one_value_however_it_is_typed_but_genotypes_are_three(fit, refusal):
    frame = by_code(["AA", "Aa", "aa"])
    typed = frame.assign(kind=np.where(frame.x > 0, ["Yes", "yes"] * 200, ["NO", "no "] * 200))
    assert len(load(fit(typed, "--epochs", 1).folder).classes_) == 2
    assert "'kind' has both" in refusal(frame.assign(kind=frame.code))
    run = fit(frame.assign(kind=frame.code), "--categories", "kind", "--epochs", 1)
    assert load(run.folder).classes_.tolist() == ["AA", "Aa", "aa"]


@pytest.mark.parametrize(("off", "on"), [("-", "+"), ("none", "yes"), ("-", "x")])
def test_a_concept_of_two_values_has_rows_on_both_sides(fit, off, on):
    frame = by_code([off, on], name="mark")
    run = fit(frame, "--concepts", "mark", "--epochs", 1)
    assert run.metrics["provided"][0]["test_auc"] is not None
    states = run.predict(run.folder.parent / "table 0.csv").interventions.str.endswith(": on")
    assert (states == (frame.mark == on)).all()


def test_a_count_with_rare_twos_is_a_concept(fit):
    frame = by_code(["0", "1"], name="copies")
    frame.loc[:3, "copies"] = "2"
    assert len(fit(frame, "--concepts", "copies", "--epochs", 1).metrics["provided"]) == 3


@pytest.mark.parametrize("names", [["null", "effect"], ["-", "+", "0"], ["-", "cat", "dog"]])
def test_classes_may_have_any_name(fit, noise, names):
    run = fit(noise(300, columns=2).assign(kind=np.resize(names, 300)), "--epochs", 1)
    assert (sorted(load(run.folder).classes_), run.metrics["test_rows"]) == (sorted(names), 60)


@pytest.mark.parametrize(
    "write",
    [
        lambda n: f"{n} kg",
        lambda n: f"USD {n * 100:,}.00",
        lambda n: f"{n - 80}°C",
        lambda n: f"{pd.Timestamp('2020-01-01') + pd.Timedelta(days=9 * n):%Y-%m-%d}",
        lambda n: f"{pd.Timestamp('2020-01-01') + pd.Timedelta(days=9 * n):%d/%m/%Y}",
        lambda n: f"{pd.Timestamp('2020-01-01') + pd.Timedelta(days=9 * n):%b %d, %Y}",
        lambda n: f"{pd.Timestamp('2020-01-01') + pd.Timedelta(seconds=n):%Y-%m-%d %H:%M:%S}",
        lambda n: f"{n // 6}:{n % 6}0",
    ],
)
def test_quantities_and_dates_are_numbers(fit, saved, write):
    amounts = np.random.default_rng(0).integers(40, 120, 400).tolist()
    frame = by_code(["a"]).assign(code=list(map(write, amounts)), kind=np.where(np.array(amounts) > 80, "hi", "lo"))
    new = saved(pd.DataFrame({"code": [write(130), write(30)], "x": 0}))
    assert fit(frame).predict(new).prediction.tolist() == ["hi", "lo"]


@pytest.mark.parametrize(
    "write",
    [
        lambda n: "<5" if n < 30 else str(n),
        lambda n: "ND" if n < 30 else f"{n / 10}",
        lambda n: f"{n} kg" if n % 2 else f"{n} lb",
        lambda n: f"{1 + n % 12:02}/{1 + n // 12:02}/2024",
    ],
)
def test_numbers_that_cannot_be_read_one_way_are_refused_by_name(refusal, write):
    assert "column 'code'" in refusal(by_code([write(n) for n in range(100)]))


def test_another_unit_at_prediction_is_refused(fit, saved):
    run = fit(by_code([f"{n} kg" for n in range(50)]), "--epochs", 1)
    assert "are in kg" in run.command("predict", run.folder, "--table", saved("code,x\n180 lb,0\n")).err


@pytest.mark.parametrize(("suffix", "separator"), [("tsv", "\t"), ("csv", ",")])
def test_a_stray_quotation_mark_swallows_no_rows(fit, tables, saved, suffix, separator):
    lines = (tables / "quote.tsv").read_text().splitlines()
    text = "".join(f"{line}\t{number or 'x'}.5\n" for number, line in enumerate(lines)).replace("\t", separator)
    exported = fit(saved(text, suffix), "--epochs", 1).export()
    assert (len(exported), exported.text[50]) == (400, '"Best bird I ever saw')


def test_quoted_cells_may_hold_anything(fit, noise):
    frame = noise(columns=2).assign(comment=[f'row {i}, "quoted"\nand, on' for i in range(400)])
    frame.loc[7, "comment"] = ("long, " * 12_000 + "\n") * 2 + "end"  # past the field limit of the csv module
    assert fit(frame, "--epochs", 1).export().comment.tolist() == frame.comment.tolist()


@pytest.fixture
def towns(fit, noise):
    frame = noise(columns=2).rename(columns={"x0": "x", "x1": "z"}).assign(town=["Paris", "Rome"] * 200)
    return fit(frame, "--epochs", 1)


def test_there_is_one_prediction_for_each_row_of_data(towns, tables, saved):
    assert towns.predict(tables / "last-row.csv").id.tolist() == ["1", "2", "3", "4"]
    new = "id,town,x,z\n,,cm,kg\n1,Paris,1,2\n2,Parsi,3,4\n3,Rome,5\nTotal,,9,6\n\nSource: the lab\n"
    assert towns.predict(saved(new)).id.tolist() == ["1", "2", "3"]
    for words in ("units: row 2", "'Parsi', in row 4", "empty: row 5", "total: row 6", "table: row 8"):
        assert words in towns.said


def test_long_ids_come_back_unchanged(towns, tmp_path):
    ids = [1234567890123456789, None, 1234567890123456790]
    frame = pd.DataFrame({"id": pd.array(ids, "Int64"), "town": "Rome", "x": 0.5, "z": 1.5})
    frame.to_parquet(tmp_path / "new.parquet")
    records = [{"id": each, "town": "Rome", "x": 0, "z": 1} for each in ids]
    (tmp_path / "new.jsonl").write_text("\n".join(map(json.dumps, records)))
    for name in ("new.parquet", "new.jsonl"):
        assert towns.predict(tmp_path / name).id.tolist() == [str(each or "") for each in ids]


@pytest.mark.parametrize("seed", range(4))
def test_whatever_export_writes_predict_reads(fit, saved, seed):
    random = np.random.default_rng(seed)
    amounts = random.normal(size=300) * 2000
    style = {"sep": ";", "decimal": ","} if seed % 2 else {}
    money = [f"{'-' * bool(each < 0)}${abs(each):,.2f}" for each in amounts]
    frame = pd.DataFrame(
        {
            "id": [f"{random.choice(['@', '=', '-', chr(39), chr(39) + '=', '0'])}{i}x" for i in range(300)],
            "=amount": [each.translate({44: 46, 46: 44}) for each in money] if style else money,
            "sign": random.choice(["+", "-", "=1", "@home", 'a "b", c'], 300),
            "size": random.normal(size=300).round(3),
            "mark": random.choice(["+", "-", ""], 300),
            "kind": np.where(amounts > 0, "+gain", "-loss"),
        }
    )
    path = saved(frame.sample(frac=1, axis=1, random_state=seed), **style)
    run = fit(path, "--concepts", "mark", "--epochs", 3)
    expected = run.predict(path)
    run.export()
    pd.testing.assert_frame_equal(run.predict(saved(run.printed)), expected)
    assert "new" not in run.said


def test_an_exported_table_trains_without_our_own_columns(fit, factors, saved):
    x, y, concepts, _ = factors(600, 1)
    first = fit(
        pd.DataFrame(x).add_prefix("m").join(concepts).assign(kind=y), "--concepts", "* high", "--max-concepts", 2
    )
    assert "discovered 1" in first.export()
    second = fit(saved(first.printed), "--concepts", "* high", "--max-concepts", 1)
    assert (second.features, second.metrics["discovered"][0]["name"]) == (first.features, "discovered 3")


@pytest.mark.parametrize("write", ["{:.2f}".format, "${:,.2f}".format, "{:.0f}00".format])
def test_a_label_of_prices_is_refused_at_once(refusal, quick, noise, write):
    random = np.random.default_rng(0)
    prices = random.choice(random.uniform(18, 1200, 1585).round(2), 7043)
    assert "'kind' has" in refusal(noise(7043, columns=2).assign(kind=[write(price) for price in prices]))
    with pytest.raises(InputError, match="measurement"):
        quick().fit(np.ones((7043, 2)), prices)
