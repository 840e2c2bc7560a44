"""The shapes that published files have give the result of a clean file, and new rows are read as the old ones were."""

import gzip
import re

import numpy as np
import pytest

from flatgrad.errors import FlatgradError
from flatgrad.tables.reading.encoder import TableEncoder
from flatgrad.tables.reading.options import Roles
from flatgrad.tables.reading.schema_inference import infer_schema
from flatgrad.tables.reading.table import Table
from tests.tables.test_tables import BODY, CLEAN, HEADER, assert_clean, read, with_column

pytestmark = pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")

FIRST, SECOND = "".join(BODY.splitlines(True)[:2]), "".join(BODY.splitlines(True)[2:])
ARFF = (
    "% Pets\n@RELATION pets\n@attribute size numeric\n@attribute city {Zürich,Paris}\n@attribute price real\n"
    "@attribute label {cat,dog}\n@data\n" + BODY
)
FORMS = {
    "aligned": "".join("".join(f"{cell:>9}" for cell in line.split(",")) + " \n" for line in CLEAN.splitlines()),
    "single spaces": CLEAN.replace(",", " "),
    "NumPy's header": "# " + CLEAN.replace(",", " "),
    "a sentence above spaces": "Pets that we sold in the year\n" + CLEAN.replace(",", "  "),
    "many titles": "".join(f"Remark {'x' * i}\n" for i in range(150)) + CLEAN,
    "many padded titles": "".join(f"Remark {'x' * i},,,\n" for i in range(150)) + CLEAN,
    "a title with many commas": "Cats, dogs, mice, rats, and other pets\n" + CLEAN,
    "many notes": CLEAN + "".join(f"Note {i}: see above\n" for i in range(40)),
    "many padded notes": CLEAN + "".join(f"Note {i}: see above,,,\n" for i in range(40)),
    "a note with many commas": CLEAN + "Sources: Ann, Bob, Cy, Di, Ed\n",
    "a note among the rows": HEADER + FIRST + "# the scales were changed here\n" + SECOND,
    "section titles": HEADER + "Spring,,,\n" + FIRST + "Autumn,,,\n" + SECOND,
    "blocks": f"North,,,\n{HEADER}{FIRST}Total,,1500.5,\n,,,\nSouth,,,\nrevised,,,\n{HEADER}{SECOND}Total,,15020,\n",
    "three header rows": HEADER + "Size from 1 to 5?,Where?,What price?,Which?\n{QID1},{QID2},{QID3},{QID4}\n" + BODY,
    "ARFF": ARFF,
}


@pytest.mark.parametrize("form", FORMS)
def test_published_forms_give_the_clean_result(text, form):
    assert_clean(read(text(FORMS[form])))


def test_every_block_may_repeat_the_units(text):
    assert read(text(f"{HEADER}cm,,EUR,\n{BODY}" * 3)).y == [0, 1] * 6


def test_what_is_skipped_among_the_rows_is_said(text):
    notices = read(text(FORMS["blocks"])).notices
    assert all(f"row {row} is skipped" in notices for row in (5, 7, 8, 9, 12))


def test_spaces_and_a_tab_before_a_quoted_name(text):
    rows = [f'{18.5 + i}   {4 + i % 2 * 4}   {307 - i}.0\t"{["ford torino", "fiat 128"][i % 2]}"\n' for i in range(6)]
    result = read(text("".join(rows)), target="last")
    assert (result.x[1], result.classes) == ([19.5, 8, 306], ["fiat 128", "ford torino"])


@pytest.mark.parametrize(
    "cells", [["1 200", "3 400"], ["5 kg", "7 kg"], ["New York", "Hong Kong"], ["Room 5", "Room 6"]]
)
def test_spaces_within_a_single_column_separate_nothing(text, cells):
    assert Table(text("\n".join(["name", *cells * 3]))).names == ["name"]


@pytest.mark.parametrize("title", ["", '"Data Source","Indicators",\n\n"Last Updated","2024-06-28",\n\n'])
@pytest.mark.parametrize("target", ["2021", "last"])
def test_years_may_name_the_columns(text, title, target):
    rows = "".join(f"Land {'ABCDEF'[i]},{i + 0.5},{i + 0.25},{i + 0.75}\n" for i in range(6))
    result = read(text(title + "Country,2019,2020,2021\n" + rows), target=target)
    assert (result.features, result.x[0], result.y[0]) == (["2019", "2020"], [0.5, 0.25], [0.75])


def test_a_first_row_of_years_above_other_years_is_data(text):
    assert read(text("1990,2001,p\n1985,2003,q\n1970,1999,p\n1991,2020,q\n"), target="last").x[0] == [1990, 2001]


def test_a_rare_first_answer_is_no_second_header(text):
    rows = "".join(f"{'ab'[i % 2]},{'cd'[i // 2 % 2]},{'pq'[i % 2]}\n" for i in range(24))
    assert len(read(text("one,two,label\nResponse,Response,Response\n" + rows)).y) == 24
    assert len(read(text("one,two,label\ne,f,r\n" + rows)).y) == 25


def test_categories_that_start_with_no_letter_show_that_there_is_no_header(text):
    rows = "".join(f"{['<18', '18-29'][i % 2]},'{'cd'[i // 2 % 2]}',{'+-'[i % 2]}ve\n" for i in range(12))
    assert len(read(text(rows), target="last").y) == 12


def test_arff_declares_categories_and_explains_what_it_cannot_hold(text):
    arff = "@relation r\n@attribute grade {1,2,3}\n@attribute label {0.5,1.5}\n@data\n1,0.5\n3,1.5\n?,0.5\n"
    result = read(text(gzip.compress(arff.encode()), "t.arff.gz"))
    assert (result.features, result.classes) == (["grade is 1", "grade is 3", "grade is missing"], ["0.5", "1.5"])
    for damaged in (arff.replace("{1,2,3}", "string"), arff.replace("3,1.5", "4,1.5"), arff[:30], arff + "1\n"):
        with pytest.raises(FlatgradError, match="ARFF"):
            read(text(damaged))


def trained(path, target="label", **roles):
    encoder, _, *_ = infer_schema(Table(path, expected=[target]), Roles(targets=[target], **roles))
    return TableEncoder.from_metadata(encoder.to_metadata())


def encoded(encoder, source):
    return np.concatenate([x for _, x in encoder.examples(Table(source, parse_options=encoder.parse_options))]).tolist()


def test_libsvm_keeps_its_indices_in_new_data(text):
    path = text("# by hand\n+1 0:7 2:0.5\n-1 1:0.25 9:3 # last\n+1\n")
    assert read(path)[:2] == ([[7, 0, 0.5, 0], [0, 0.25, 0, 3], [0, 0, 0, 0]], [1, 0, 1])
    assert encoded(trained(path), text("0 2:4 5:1\n")) == [[0, 0, 4, 0]]
    with pytest.raises(FlatgradError, match="libsvm"):
        read(text("1 3:1 2:1\n"))


def test_columns_with_one_name_are_told_apart_by_their_order(text):
    path = text("a,a,label\n1,5,p\n2,7,q\n")
    assert read(path)[::2][:2] == ([[1, 5], [2, 7]], ["a", "a (2)"])
    assert encoded(trained(path, ignore=["1"]), path) == [[5], [7]]
    with pytest.raises(FlatgradError, match="several columns called 'a'"):
        encoded(trained(text("a,label\n1,p\n2,q\n", "single.csv")), path)


def test_amounts_in_thousands_and_millions(text):
    result = read(with_column(text, "a", ["$56.5M", "$537K", "$1.25bn", "-$2k", "$950"]))
    assert [row[0] for row in result.x] == [56_500_000, 537_000, 1_250_000_000, -2000, 950]
    with pytest.raises(FlatgradError, match="suffixes such as K and M"):
        read(with_column(text, "a", ["950", "20", "30", "1.5K"]))


def test_a_cell_may_be_of_any_length(text):
    assert read(text(f"a,body,label\n1,{'w' * 200_000},p\n2,w,q\n"), roles={"ignore": ["body"]}).x == [[1], [2]]


def test_the_advice_on_an_encoding_names_the_row_and_another_encoding(text):
    with pytest.raises(FlatgradError, match=r"row 6, is not text .* --encoding latin-1") as error:
        read(text(CLEAN.encode("cp1252") + b"1,\x81,2,cat\n"), encoding="cp1252")
    assert "--encoding cp1252" not in str(error.value)


def test_codes_keep_their_zeros_and_merged_numbers_are_said(text):
    codes = ["250", "250.0", "250.00", "008.0", "8", "V58.0"]
    result = read(with_column(text, "a", codes), roles={"categorical": ["a"]})
    assert (result.features[:6], np.array(result.x)[:, :6].tolist()) == (
        [f"a is {c}" for c in codes],
        np.eye(6).tolist(),
    )
    assert "'2', '2.0' count as one" in read(with_column(text, "a", [2, 2.0, 3]), roles={"categorical": ["a"]}).notices


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (["1.500,5", "2.000"], "a\n520.500\n", [[520_500]]),
        (["1.500,5", "2.000"], "520.500\n", [[520_500]]),
        (["1.500,5", "2.000"], "a\n520.500\n2.5\n", [[520.5], [2.5]]),
        (["1.500,5", "2.000"], {"a": [520.125, 3]}, [[520.125], [3]]),
        (["1,500.5", "2,000"], 'a\n"520,500"\n', [[520_500]]),
        (["$5", "$7"], "a\n$6\n8\n9\n", [[6], [8], [9]]),
        (["True", "False"], "a\n1\n0.0\nyes\nN\n", [[0, 1], [1, 0], [0, 1], [1, 0]]),
        (["no", "yes"], {"a": [True, False]}, [[0, 1], [1, 0]]),
        (["0", "1"], "a\nTRUE\nno\n1\n", [[1], [0], [1]]),
        (["F", "M"], {"a": [0]}, [[0, 0]]),
        (["007", "X1"], {"a": [7]}, [[1, 0]]),
        (["Average", "Good"], "a\nGood\nAverage\n", [[0, 1], [1, 0]]),
    ],
)
def test_new_rows_are_read_as_the_training_table_was(text, old, new, expected):
    encoder = trained(text("a;label\n" + "".join(f"{cell};{'pq'[i % 2]}\n" for i, cell in enumerate(old * 3))))
    assert encoded(encoder, text(new) if isinstance(new, str) else new) == expected


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
def test_rows_with_only_their_text_are_examples_wherever_they_stand(text, order):
    full = [[["mail", "chat"][i % 2], str(i), f"The parcel {i} came late"] for i in range(8)]
    sparse = [["", "", "Re: nobody answered the phone"], ["", "", "Send the invoice once more"]]
    rows = [["channel", "days", "message"], *sparse, *full, *sparse[::-1], ["", "", "Hello"]]
    table = Table(text("".join(",".join(row[i] for i in order) + "\n" for row in rows)))
    assert next(table.chunks()).rows.tolist() == list(range(2, 15))


def test_a_row_that_lost_a_field_is_no_note(text):
    with pytest.raises(FlatgradError, match=re.escape("row 3: the table has 4 columns")):
        read(text("name,a,b,label\nAnn,1,2,p\nBob van der Berg,3,q\nCy,4,5,p\nDi,6,7,q\n"))
