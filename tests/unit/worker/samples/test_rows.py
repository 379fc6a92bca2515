"""Samples in tables, as people keep them."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from onnxd.messages import SNAPSHOT, Port, Preprocess, StageError
from onnxd.runtime.table import Column, Table
from onnxd.worker.samples.columns import table_of
from onnxd.worker.samples.context import Context
from onnxd.worker.samples.readers import read_samples
from onnxd.worker.samples.text_files import read_rows

pytestmark = pytest.mark.usefixtures("job_folder")


def numbers(content, name="n.csv", **more):
    if content:
        Path(SNAPSHOT, name).write_text(content)
    inputs = [Port("x", "float32", ("n", 2))]
    context = Context(name, inputs, 2, width=1, table=table_of(inputs), **more)
    return read_samples(context, Preprocess())


@pytest.mark.parametrize(
    "content",
    [
        "a,b,target\n1.5,2,7.5\n3,,9",
        ",Target_price,a,b\n0,7.5,1.5,2\n1,9,3,NA\n",
        "\ufeffsep=;\r\nID;a;b;y\r\n\r\nx1;1,5;2;7,5\r\nx2;3;;9\r\n",
        "Prices\ndate\ta\tb\tlabel\n2026-01-01\t1.5\t2\t7.5\n2026-01-02\t3\tnan\t9",
    ],
)
def test_a_table_of_numbers_gives_the_clean_files_samples(content):
    samples = numbers(content)
    assert np.array_equal(samples.feeds([0, 1])["x"], [[1.5, 2], [3, np.nan]], equal_nan=True)
    assert (samples.labels.tolist(), samples.with_nan) == ([[7.5], [9]], [1])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a,b,price\n1,2,3", "has 3 features, ending in ⟦'a', 'b', 'price'⟧; the model takes 2"),
        ("a,b\n1,2\n3,red", "line 3, has ⟦'red'⟧ under ⟦b⟧"),
        ('a,b\n"1,200",2', "line 2, has ⟦'1,200'⟧"),
        ("a;b\n52.000;2", "could be a decimal one or separate thousands"),
        ("a;b\n0,5;2\n1;0.25", 'line 3, has ⟦.0.25.⟧ under ⟦b⟧, although earlier cells have ","'),
        ("a,b\n1,2\n3", "line 3, has 1 cells"),
        ("id,a,target\n1,2,3", "has 1 features"),
        ("a\n1", "no line with the model's 2 features"),
    ],
)
def test_an_ambiguous_table_of_numbers_names_the_cause(content, words):
    with pytest.raises(StageError, match=words):
        numbers(content)


def test_a_long_table_is_thinned_evenly_and_keeps_its_rare_label():
    lines = (f"{row},0,{int(row % 1000 == 7)}" for row in range(20_000))
    samples = numbers("a,b,label\n" + "\n".join(lines), max_rows=500)
    kept = samples.feeds(list(range(len(samples.identities))))["x"][:, 0]
    assert 400 < len(kept) <= 1000 and samples.labels.sum() == 20
    assert np.median(kept) == pytest.approx(10_000, rel=0.25)


@pytest.mark.parametrize(
    ("content", "first_row"),
    [
        ("a;b\n52.000;3\n1;0,5", [52000, 3]),
        ("a;b\n4,585;1.234,5\n1;2", [4.585, 1234.5]),
        ('a,b\n"4,585",52.125\n1,0.5', [4585, 52.125]),
        ("a,b\n52.125,3\n1,2", [52.125, 3]),
        ("a;b\n1\u202f234,5;\N{MINUS SIGN}2e1\n1;2", [1234.5, -20]),
        ("true,inf\n1,2", [1, np.inf]),
    ],
)
def test_one_decimal_mark_holds_for_the_whole_file(content, first_row):
    assert numbers(content).feeds([0])["x"].tolist() == [first_row]


def test_a_blank_label_does_not_turn_classes_into_targets():
    assert numbers("x,y,label\n1,2,0\n3,4,\n5,6,1").labels is None


def workbook(name, rows):
    book = openpyxl.Workbook()
    book.active.append(["About this data"])
    sheet = book.create_sheet()
    for row in rows:
        sheet.append(row)
    book.save(Path(SNAPSHOT, name))


PEOPLE = Table(
    columns=(
        Column(name="Age_years", input="numbers"),
        Column(name="name", input=""),
        Column(name="plan", input="strings", categories=("None", "pro")),
        Column(name="spend", input="numbers", takes_gaps=False),
    ),
    gap_text="<NA>",
)
HEADER = ["SPEND", "Plan", "churned", "age years"]
ROWS = [[1.125, "pro", "yes", 30], [2, None, "no", None], [3, "None", "no", 41]]
REFUSED = [[None, "pro", "no", 1], [4, "gold", "no", 1]]


def people(name):
    inputs = [Port("numbers", "float64", ("n", 2)), Port("strings", "string", ("n", 1))]
    context = Context(name, inputs, 2, label_names=("no", "yes"), width=2, table=PEOPLE)
    return read_samples(context, Preprocess()), context.notes


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet", "a.XLSX"])
def test_each_format_gives_the_models_columns_by_name(name):
    path, frame = Path(SNAPSHOT, name), pd.DataFrame([*ROWS, *REFUSED], columns=HEADER)
    {
        ".csv": lambda: frame.to_csv(path),
        ".tsv": lambda: frame.to_csv(path, sep="\t", index=False),
        ".jsonl": lambda: frame.to_json(path, orient="records", lines=True),
        ".parquet": lambda: frame.set_axis([5, 3, 9, 1, 0]).to_parquet(path),
        ".XLSX": lambda: workbook(
            name, [["Q3"], [], [None, *HEADER], *([None, *row] for row in [*ROWS, [], *REFUSED])]
        ),
    }[path.suffix]()
    samples, notes = people(name)
    feeds = samples.feeds([0, 1, 2])
    assert np.array_equal(feeds["numbers"], [[30, 1.125], [np.nan, 2], [41, 3]], equal_nan=True)
    assert feeds["strings"].tolist() == [["pro"], ["<NA>"], ["None"]]
    assert samples.labels.tolist() == [1, 0, 0] and "2 samples were left out" in notes[-1]


def test_a_missing_column_is_named():
    Path(SNAPSHOT, "a.csv").write_text("spend,plan,churned\n1,pro,no")
    with pytest.raises(StageError, match="lacks these columns, or has them twice: Age_years"):
        people("a.csv")


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet"])
def test_a_broken_file_fails_in_words_about_that_file(name):
    with pytest.raises(StageError, match=f"{name} cannot be read as an? .{name[2:]}"):
        numbers("a,b\n1,2", name)


def test_texts_come_from_workbooks_and_parquet_too():
    workbook("a.xlsx", [["Reviews"], ["Text", "Label"], ["good", 1], [], [2026, 0]])
    frame = pd.DataFrame({"Text": ["good", "2026"], "Label": [1, 0]})
    frame.to_parquet(Path(SNAPSHOT, "a.parquet"))
    for name in ("a.xlsx", "a.parquet"):
        found = [(row.texts, row.label) for row in read_rows(Path(SNAPSHOT, name))]
        assert found == [(("good",), "1"), (("2026",), "0")]
