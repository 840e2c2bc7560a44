"""Tables as people save and type them give the clean result, or a message that names the cause."""

import datetime
import gzip
import re
import warnings
from typing import NamedTuple

import numpy as np
import openpyxl
import polars as pl
import pytest

from flatgrad.data.notices import naming_flags
from flatgrad.data.task import Task
from flatgrad.errors import FlatgradError
from flatgrad.tables.reading.columns import NumberColumn
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.options import Roles, TableOptions
from flatgrad.tables.reading.schema_inference import infer_schema
from flatgrad.tables.reading.table import Table

HEADER = "size,city,price,label\n"
BODY = "1.5,Zürich,1200.5,cat\n-2.25,Paris,300,dog\n3,Paris,15000,cat\n0.125,Zürich,20,dog\n"
CLEAN = HEADER + BODY
CELLS = [line.split(",") for line in CLEAN.splitlines()]
TYPED = [CELLS[0], *([float(size), city, float(price), label] for size, city, price, label in CELLS[1:])]
FEATURES = [[1.5, 0, 1, 1200.5], [-2.25, 1, 0, 300], [3, 1, 0, 15000], [0.125, 0, 1, 20]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


class Read(NamedTuple):
    x: list
    y: list
    features: list
    classes: list
    notices: str


def read(source, target="label", task=None, rows=None, roles=None, **options):
    with naming_flags(), warnings.catch_warnings(record=True, action="always") as notices:
        table = Table(source, TableOptions(**options), [target])
        encoder, classes, *_ = infer_schema(table, Roles(targets=[target], **roles or {}), task)
        batches = list(TableEncoder.from_metadata(encoder.to_metadata()).batches(table, classes, rows))
    x, y = (np.concatenate([batch[part] for batch in batches]).tolist() for part in (0, 1))
    return Read(x, y, encoder.features, classes, "\n".join(str(notice.message) for notice in notices))


def assert_clean(result):
    assert (result.x, result.y, result.classes) == (FEATURES, [0, 1, 0, 1], ["cat", "dog"])


@pytest.fixture
def workbook(tmp_path):
    def save(**sheets):
        book = openpyxl.Workbook(write_only=True)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return save


def with_column(text, name, cells):
    """A table of these cells, beside a plain column and two classes."""
    return text(f"{name};plain;label\n" + "".join(f"{cell};0.5;{'pq'[i % 2]}\n" for i, cell in enumerate(cells)))


SILENT_FORMS = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows line ends": CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "separator line": "sep=~\n" + GERMAN.replace(";", "~"),
    "thousands points": GERMAN.replace("1200", "1.200").replace("15000", "15.000"),
    "thousands spaces": GERMAN.replace("15000", "15\N{NO-BREAK SPACE}000"),
    "thousands commas": CLEAN.replace("1200.5", '"1,200.5"').replace("15000", '"15,000"'),
    "quotes and spaces": re.sub(r"[^,\n]+", r' "\g<0> "', CLEAN),
    "empty rows": "\n" + CLEAN.replace("dog\n", "dog\n\n  \n,,,\n"),
    "empty columns around": re.sub(r"(?m)^.+$", r",\g<0>,", CLEAN),
    "header in capitals": HEADER.upper() + BODY,
    "exponents": CLEAN.replace("15000", "1.5E+04"),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "accountants' minus": CLEAN.replace("-2.25", "(2.25)"),
    "trailing minus": CLEAN.replace("-2.25", "2.25-"),
    "full-width digits": CLEAN.replace("300", "\uff13\uff10\uff10"),
    "accent as its own character": CLEAN.replace("ü", "u\u0308", 1),
}
NOTED_FORMS = {
    "title": ("Pets, 2024\n\n" + CLEAN, "starts at row 3"),
    "group names": ("Place,,Money,\n" + CLEAN, "starts at row 2"),
    "units": (HEADER + "cm,,EUR,\n" + BODY, "row 2 is skipped"),
    "total": (CLEAN + "Total,,16520.5,\n", "row 6 is skipped"),
    "total with a count": (CLEAN + "Total (4 pets),,16520.5,\n", "row 6 is skipped"),
    "footnote with a comma": (CLEAN + "\nSource: our own, 2024\n", "row 7 is skipped"),
    "notes below a gap": (CLEAN + "\n,Notes,,\n,by hand,,\n", "row 7 is skipped"),
    "joined files": (CLEAN.replace("3,Paris", "\ufeff" + HEADER + "3,Paris"), "row 4 is skipped, as it repeats"),
    "footnote": (CLEAN + "\nSource: our own\n", "row 7 is skipped"),
    "currency": (re.sub(r"([\d.]+),(cat|dog)", r"$\1,\2", CLEAN), "without their unit, '$'"),
    "another case": (CLEAN.replace("dog", "Dog.", 1).replace("Dog.", "dog.", 1), "'dog.' is taken for 'dog'"),
    "padded with NUL": (CLEAN.replace("dog", "dog\0", 1), "'dog\\x00' is taken for 'dog'"),
    "no target": (CLEAN + "1,Paris,2,NA\n", "row 6, column 'label': 'NA' is a missing target"),
}
REFUSED_FORMS = {
    "dirty cell": (CLEAN.replace("300", "about 300"), "row 3, column 'price': 'about 300' is not a number"),
    "stray comma": (CLEAN.replace("300", "3,00"), "row 3: the table has 4 columns, but this row has 5"),
    "cut short": (CLEAN[:-8], "row 5: the table has 4 columns, but this row has 2"),
    "open quote": (CLEAN.replace("3,Paris", '3,"Paris'), "row 4: the fields cannot be told apart"),
    "two decimal marks": (GERMAN.replace("1,5", "1.5"), "row 2, column 'size': '1.5' is not a number"),
    "ambiguous point": ("a;label\n1.234;p\n5;q\n", "row 2, column 'a': the mark in '1.234' could be"),
    "ambiguous comma": ('a,label\n"1,234",p\n5,q\n', "row 2, column 'a': the mark in '1,234' could be"),
    "infinity": (CLEAN.replace("300", "inf"), "row 3, column 'price': 'inf' is too large"),
    "two targets": (CLEAN.replace("city", "label"), "several columns called 'label'"),
    "one class": (CLEAN.replace("dog", "cat"), "is always 'cat'"),
    "header only": (HEADER, "no rows of data"),
    "empty": ("", "is empty"),
    "Windows encoding": (CLEAN.encode("cp1252"), "--encoding cp1252"),
    "UTF-16": (CLEAN.encode("utf-16"), "--encoding utf-16"),
}


@pytest.mark.parametrize("form", SILENT_FORMS)
def test_ordinary_forms_give_the_clean_result(text, form):
    result = read(text(SILENT_FORMS[form]), rows=3)
    assert_clean(result)
    assert result.notices == ""


@pytest.mark.parametrize("form", NOTED_FORMS)
def test_what_is_skipped_or_changed_is_said(text, form):
    content, notice = NOTED_FORMS[form]
    assert_clean(result := read(text(content)))
    assert notice in result.notices


@pytest.mark.parametrize("form", REFUSED_FORMS)
def test_doubtful_forms_are_refused_with_their_cause(text, form):
    content, message = REFUSED_FORMS[form]
    with pytest.raises(FlatgradError, match=re.escape(message)):
        read(text(content))


def test_options_settle_what_is_doubtful(text):
    assert_clean(read(text(CLEAN.encode("utf-16")), encoding="utf-16"))
    assert_clean(read(text(CLEAN.replace(",", "  ")), separator=" "))
    assert read(text("a;label\n1.234;p\n5;q\n"), decimal=",").x == [[1234], [5]]
    assert read(text("a,label\n-999.0,p\n5,q\nlost,p\n"), missing=("-999", "Lost")).x == [[5, 1], [5, 0], [5, 1]]
    assert read(text("2023,2024\n7,1\n5,0\n7,1\n"), target="2024", header_row=1).x == [[7], [5], [7]]


@pytest.mark.parametrize("body", [BODY, "Pets\n" + BODY, GERMAN.split("\n", 1)[1]])
def test_a_table_without_a_header_keeps_its_first_row(text, body):
    assert_clean(read(text(body), target="last"))
    assert_clean(read(text(body), target="4"))


def test_a_table_of_text_alone_may_have_a_header_or_not(text):
    body = "red,round,p\nred,flat,q\nblue,round,p\nblue,flat,q\n"
    assert read(text(body), target="3").y == read(text("colour,shape,label\n" + body), target="3").y == [0, 1, 0, 1]


def test_a_dirty_first_row_is_not_taken_for_units(text):
    with pytest.raises(FlatgradError, match="row 2, column 'a': 'big' is not a number"):
        read(text("a,label\nbig,p\n1,q\n2,p\n3,q\n"))


def test_a_dirty_first_row_with_a_new_name_is_not_taken_for_units(text):
    with pytest.raises(FlatgradError, match="row 2, column 'a': 'tbd' is not a number"):
        read(text("a,label\ntbd,r\n1,q\n2,p\n3,q\n"))


def test_a_last_row_with_one_value_is_an_example(text):
    table = Table(text("city,size,price\nOslo,1,\nRome,2,\nNew York,,\n"))
    assert next(table.chunks()).rows.tolist() == [2, 3, 4]


def test_a_header_may_name_only_the_target(text):
    assert_clean(read(text(",,,label\n" + BODY)))


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["$ 5.50", "$ -", "$ (4.25)", "-$3"], [5.5, 0, -4.25, -3]),
        (["CHF 1'200.50", "CHF 3"], [1200.5, 3]),
        (["R$ 1.200,50", "R$ 3,25"], [1200.5, 3.25]),
        (["₹1,23,456", "₹12,34,567.5"], [123456, 1234567.5]),
        (["50%", "12,5%", "0,25"], [0.5, 0.125, 0.25]),
    ],
)
def test_amounts_as_spreadsheets_format_them(text, cells, numbers):
    assert [row[0] for row in read(with_column(text, "a", cells)).x] == numbers


def test_a_percentage_without_its_sign_is_refused(text):
    with pytest.raises(FlatgradError, match="row 4, column 'a': '7' has no percent sign"):
        read(with_column(text, "a", ["5%", "6%", "7"]))


def test_codes_with_leading_zeros_are_pointed_out(text):
    assert "'02134' looks like a code" in read(with_column(text, "zip", ["10001", "02134"] * 3)).notices


def test_a_total_without_a_label_is_left_out(text):
    result = read(with_column(text, "a", [3, 1, 4, 9, 17]))
    assert [row[0] for row in result.x] == [3, 1, 4, 9]
    assert "row 6 is left out, as it is a total" in result.notices
    path = with_column(text, "a", [3, 1, 4, 9, 17])
    encoder = TableEncoder([NumberColumn("a")], ["plain"], ["a", "plain"])
    with pytest.warns(UserWarning, match="row 6 is left out"):
        assert [batch.x.tolist() for batch in encoder.batches(Table(path), None, 2)] == [[[3], [1]], [[4], [9]]]
    assert read(with_column(text, "a", [0, 1, 0, 0, 1])).notices == ""


@pytest.mark.parametrize(
    ("cells", "features"),
    [([1_700_000_003, 1_700_000_004, 1_700_000_007], [0, 1, 4]), (["1e-9", "2e-9", "3e-9"], [0.5, 1, 1.5])],
)
def test_a_range_that_float32_would_blur_is_spread_out(text, cells, features):
    assert np.float32(read(with_column(text, "a", cells * 2)).x)[:3, 0] == pytest.approx(features)


def test_a_target_that_float32_would_blur_is_refused(text):
    with pytest.raises(FlatgradError, match=r"only runs from 1700000003\.5 to 1700000050, .* Subtract"):
        read(with_column(text, "a", [1_700_000_003.5, 1_700_000_050] * 3), target="a")


def test_an_empty_row_in_a_single_column_is_pointed_out(text):
    with pytest.warns(UserWarning, match="empty rows are skipped, first row 3"):
        Table(text('a\n1\n""\n3\n'))


def test_a_column_of_vectors_gives_one_feature_per_element():
    result = read(pl.DataFrame({"v": [[0.5, 2.0], [3.0, 4.0]], "label": ["p", "q"]}))
    assert (result.features, result.x) == (["v[0]", "v[1]"], [[0.5, 2], [3, 4]])
    uneven = pl.DataFrame({"v": [[0.5, 2.0], [3.0]], "a": [4, 6], "label": ["p", "q"]})
    assert "differ in length" in read(uneven).notices
    assert read(uneven, roles={"ignore": ["v"]}).x == [[4], [6]]


def test_the_numbered_header_of_pandas_is_no_data(text):
    assert read(text("0,1,2,3\n5,6,7,1\n6,5,7,0\n"), target="3").x == [[5, 6, 7], [6, 5, 7]]


def test_gzip_and_parquet(text, tmp_path):
    assert_clean(read(text(gzip.compress(CLEAN.encode()), "t.CSV.GZ")))
    frame = pl.DataFrame(TYPED[1:], TYPED[0], orient="row")
    frame.write_parquet(tmp_path / "t [1].parquet")
    assert_clean(read(tmp_path / "t [1].parquet", rows=3))
    (tmp_path / "parts").mkdir()
    frame[:1].write_parquet(tmp_path / "parts/0.parquet")
    frame[1:].write_parquet(tmp_path / "parts/1.parquet")
    assert_clean(read(tmp_path / "parts"))


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx"])
def test_a_file_that_is_not_what_its_name_says(text, name):
    with pytest.raises(FlatgradError, match=re.escape(name)):
        read(text(CLEAN, name))


def test_workbooks(workbook):
    assert_clean(read(workbook(data=TYPED)))
    assert_clean(read(workbook(data=CELLS)))
    assert_clean(read(workbook(data=[["Pets"], [], *([None, *row] for row in TYPED)])))
    assert_clean(result := read(workbook(notes=[["Read me"]], data=TYPED)))
    assert "reading the largest sheet, 'data'" in result.notices
    assert_clean(read(workbook(larger=TYPED * 2, data=TYPED), sheet="Data"))


def test_a_workbook_keeps_all_digits_and_its_row_numbers(workbook):
    rows = [[], ["a", "label"], [1.234567890123e-12, True], [0.1234567890123, False], [1, True]]
    assert read(workbook(data=rows))[:2] == ([[1.234567890123e-12], [0.1234567890123], [1]], [1, 0, 1])
    with pytest.raises(FlatgradError, match="row 6, column 'a': '2024-01-05 00:00:00' is not a number"):
        read(workbook(data=[*rows, [datetime.date(2024, 1, 5), False]]))


@pytest.mark.parametrize(
    "spelling", ["", "NA", "n/a", "NaN", "null", "None", "?", "-", "#DIV/0!", " ", ":", "..", "[c]"]
)
def test_missing_numbers_get_the_mean_and_a_flag(text, spelling):
    result = read(with_column(text, "a", [1, spelling, 5, 3]))
    assert [row[:2] for row in result.x] == [[1, 0], [3, 1], [5, 0], [3, 0]]
    assert "row 3, column 'a'" in result.notices


def test_a_dirty_cell_far_down_is_found(text):
    with pytest.raises(FlatgradError, match="row 12002, column 'a': '7x' is not a number"):
        read(with_column(text, "a", [7] * 12_000 + ["7x"]))


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("customer_id", [5 * i * i for i in range(12)], "looks like an identifier"),
        ("n", range(1, 13), "only counts the rows"),
        ("ticket", [f"T-{i}" for i in range(12)], "looks like an identifier"),
        ("void", [""] * 12, "is empty"),
    ],
)
def test_columns_that_say_nothing_are_left_out_with_a_notice(text, name, cells, reason):
    result = read(with_column(text, name, cells))
    assert result.features == ["plain"]
    assert f"column {name!r} {reason}" in result.notices


def test_dates_and_free_text_are_features(text):
    sold = read(with_column(text, "sold", ["31/01/2024", "2024-02-01 12:00", "1 Mar 2024"] * 4))
    weekday, hour = (sold.features.index(f"{part} of sold") for part in ("weekday", "hour"))
    assert [(row[weekday], row[hour]) for row in sold.x[:3]] == [(2, 0), (3, 12), (4, 0)]
    assert "comment #0" in read(with_column(text, "comment", [f"It was day {i}" for i in range(12)])).features


def test_the_index_that_pandas_writes_is_left_out(text):
    assert read(with_column(text, "", [7, 3, 90, 12, 5])).features == ["plain"]


NORTH, SOUTH = "North,3.5,p\nNorth,4,q\nNorth,1,p\n", "South,20,q\nSouth,7,p\n"
SUBTOTALS = {
    "below": f"{NORTH}Total,8.5,q\n{SOUTH}Total,27,q\n",
    "above": f"Total,8.5,q\n{NORTH}Total,27,q\n{SOUTH}",
    "one": f"{NORTH}Total for the north,8.5,q\n{SOUTH}",
    "of a pivot table's means": f"{NORTH}North Total,2.83,q\n{SOUTH}South Total,13.5,q\n",
    "by name": f"{NORTH}Subtotal,2,q\n{SOUTH}",
}


@pytest.mark.parametrize("form", SUBTOTALS)
@pytest.mark.parametrize("rows", [None, 2])
def test_subtotals_are_no_examples(text, form, rows):
    result = read(text("region,sales,label\n" + SUBTOTALS[form]), rows=rows)
    assert result.x == [[1, 0, 3.5], [1, 0, 4], [1, 0, 1], [0, 1, 20], [0, 1, 7]]
    assert "give --categorical 'region'" in result.notices


def test_a_category_may_be_called_total(text):
    assert len(read(text(f"brand,sales,label\n{NORTH}Total,5,q\nTotal,6,p\n{SOUTH}")).y) == 7
    assert len(read(text("region,sales,label\n" + SUBTOTALS["above"]), roles={"categorical": ["region"]}).y) == 7


def test_a_mark_among_many_numbers_is_asked_about_however_often_it_stands(text):
    path = with_column(text, "a", ["x" if i % 3 == 0 else i + 0.5 for i in range(90)])
    with pytest.raises(FlatgradError, match="give --missing 'x'"):
        read(path)
    assert read(path, missing=("x",)).features == ["a", "a is missing", "plain"]


def test_the_user_has_the_last_word_on_a_column(text):
    assert read(with_column(text, "n", range(12)), roles={"numeric": ["n"]}).features == ["n", "plain"]
    result = read(with_column(text, "rooms", [1, "2.0", "3+", 2]), roles={"categorical": ["rooms"], "ignore": ["2"]})
    assert result.features == ["rooms is 1", "rooms is 2", "rooms is 3+"]


def test_numbers_among_much_text_become_categories_with_a_notice(text):
    result = read(with_column(text, "deck", [1, 2, "top", "low"] * 4))
    assert "row 4, column 'deck': 'top' is not a number" in result.notices
    assert len(result.features) == 5


def test_percentages_are_fractions_as_in_a_workbook(text):
    assert [row[0] for row in read(with_column(text, "a", ["50%", "12.5 %", "0.25"])).x] == [0.5, 0.125, 0.25]


@pytest.mark.parametrize(
    ("cells", "task", "classes"),
    [
        (["10", "2", "2.0", "10"], None, ["2", "10"]),
        (["+", "-", "none", "+"], None, ["+", "-", "none"]),
        (["a", "A", "a", "A"], None, ["A", "a"]),
        (["0.5", "1", "1", "0.5"], None, None),
        (["0.5", "1", "1", "0.5"], Task.CLASSIFICATION, ["0.5", "1"]),
        (["0", "1", "1", "0"], Task.REGRESSION, None),
        ([str(i % 30) for i in range(90)], None, None),
    ],
)
def test_the_target_decides_the_task(text, cells, task, classes):
    result = read(text("a,label\n" + "".join(f"0.5,{cell}\n" for cell in cells)), task=task)
    assert (result.classes, len(result.y)) == (classes, len(cells))
