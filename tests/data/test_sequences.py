import warnings

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.tables.reading import sequences

pytestmark = pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")
VALUES = np.array([[[1.5, -2], [3e-3, 40]], [[0, 1], [2.25, 3]], [[7, 8.5], [9, 1]]], np.float32)


def read(folder, texts, **options):
    for index, text in enumerate(texts):
        (folder / f"{index}.csv").write_bytes(text.encode())
    return fg.read_sequences(folder, channels_last=True, **options).x


@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize(
    ("separator", "decimal", "end"), [(",", ".", "\n"), (";", ",", "\r\n"), ("\t", ".", "\n"), ("   ", ".", "\n")]
)
def test_plain_files_after_the_first_are_not_analysed(tmp_path, monkeypatch, header, separator, decimal, end):
    opened, table = [], sequences.Table
    monkeypatch.setattr(sequences, "Table", lambda path, *rest: opened.append(path) or table(path, *rest))
    files = [[["a", "b"]] * header + [[f"{v:g}".replace(".", decimal) for v in row] for row in x] for x in VALUES]
    texts = ["\ufeff" + "".join(separator.join(row) + end for row in rows) for rows in files]
    np.testing.assert_array_equal(read(tmp_path, texts), VALUES)
    assert len(opened) == 1


def test_other_forms_among_plain_files_give_the_same(tmp_path):
    texts = ["a,b\n1.5,-2\n0.003,40\n", "b,a\n1,0\n\n3,2.25\n", "Run 3\na;b\n7;8,5\n9;1\n"]
    np.testing.assert_array_equal(read(tmp_path, texts), VALUES)


def test_a_first_row_that_counts_up_is_data_where_no_file_has_a_header(tmp_path):
    assert read(tmp_path, ["5,5,5,5\n6,6,6,6\n", "0,1,2,3\n4,4,4,4\n"])[1].tolist() == [[0, 1, 2, 3], [4] * 4]


@pytest.mark.parametrize("row", ["1,", "1", "1,2,3", "1,1e39", "1,nan", "1,-", "1,2-3", "-999,1"])
def test_a_fault_in_a_later_file_is_named(tmp_path, row):
    options = {"missing": ("-999",)} if "999" in row else {}
    with pytest.raises(fg.DataError, match=r"1\.csv.*row 3"):
        read(tmp_path, ["a,b\n1,2\n", f"a,b\n1,2\n{row}\n3,4\n5,6\n"], **options)


def test_a_folder_gives_one_note(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as caught:
        read(tmp_path, [f"Run {index}\n1,2,3\n4,5,6\n7,8,9\n" for index in range(5)])
    (note,) = caught
    assert "(4 more notes like this.)" in str(note.message)
