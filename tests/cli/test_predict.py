import csv
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import flatgrad as fg
from flatgrad.tables.answers.columns import predict_table


@pytest.fixture
def model(flatgrad, homes):
    flatgrad("train homes.csv --target kind --ignore price --epochs 30")


@pytest.fixture
def plain(flatgrad):
    """A network from Python that knows no columns. After its normalizer, the larger of a - 10 and b wins."""
    net = fg.MultiLayerNetwork([fg.Output(2, has_bias=False)], (2,))
    net.param_table["0_W"][...] = np.eye(2)
    net.normalizer = fg.Standardizer([10, 0], [1, 1])
    fg.save(net, "plain.zip")


@pytest.mark.filterwarnings("ignore:The model is saved")
@pytest.mark.parametrize(
    ("loss", "heading", "value"),
    [("logit_cross_entropy", "p(1)", 0.7311), ("logit_xent", "p(1)", 0.8808), ("hinge", "score(1)", 2)],
)
def test_only_probabilities_are_called_so(flatgrad, loss, heading, value):
    fg.save(fg.MultiLayerNetwork([fg.LossLayer(loss=loss)], (2,)), "model.zip")
    np.save("x.npy", [[1.0, 2.0]])
    headings, row = flatgrad("predict model.zip x.npy --probabilities").rows
    assert (headings[-1], float(row[-1])) == (heading, pytest.approx(value, abs=1e-4))


def test_columns_are_matched_by_name(flatgrad, model, write):
    write("new.csv", [[" CITY ", "notes", "Area"], ["Rome", "x", 45], ["oslo", "y", 45], ["Oslo", "z", 130]])
    run = flatgrad("predict model.zip new.csv")
    assert (run.rows, run.err) == ([["kind"], ["loft"], ["flat"], ["house"]], "")


@pytest.mark.parametrize("row", [["H1", 45, "Rome", "flat", 1], ["H1", 45, "Rome", 1], [45, "Rome"]])
def test_columns_without_a_header_are_matched_by_position(flatgrad, model, write, row):
    write("new.csv", [row])
    run = flatgrad("predict model.zip new.csv")
    assert run.rows == [["kind"], ["loft"]]
    assert "matched by position" in run.err


def test_an_absent_column_is_named(flatgrad, model, write):
    write("new.csv", [["area", "town"], [45, "Rome"]])
    assert "lacks 1 column that the model needs: 'city'" in flatgrad("predict model.zip new.csv", code=1).err


def test_unseen_categories_and_gaps_are_handled_and_reported(flatgrad, model, write):
    write("new.csv", [["area", "city"], [130, "Oslo"], [130, "Bern"], ["", "Rome"]])
    run = flatgrad("predict model.zip new.csv")
    assert run.rows[1:3] == [["house"], ["house"]]
    assert len(run.rows) == 4
    assert "row 3, column 'city': 'Bern' was not seen in training" in run.err
    assert "row 4, column 'area': the empty cell is a missing value" in run.err


def test_probabilities_kept_columns_json_and_arrays_agree(flatgrad, model, homes):
    heading, first, *_ = flatgrad("predict model.zip homes.csv --probabilities --keep id --keep kind").rows
    assert heading == ["id", "kind", "predicted kind", "p(flat)", "p(house)", "p(loft)"]
    assert first[:3] == ["H0", homes[1][3], homes[1][3]]
    record = flatgrad("predict model.zip homes.csv --probabilities --json").json[0]
    assert flatgrad("predict model.zip homes.csv --out p.npy").out == ""
    np.testing.assert_allclose(np.load("p.npy")[0], np.array(first[3:], float), rtol=1e-6)
    np.testing.assert_allclose(np.load("p.npy")[0], list(record.values())[1:], rtol=1e-6)


def test_a_failed_run_leaves_the_earlier_output(flatgrad, model, write):
    write("new.csv", [["area", "city"], [45, "Rome"], ["big", "Rome"], [50, "Oslo"]])
    Path("out.csv").write_text("earlier")
    assert "row 3, column 'area': 'big' is not a number" in flatgrad("predict model.zip new.csv -o out.csv", 1).err
    assert Path("out.csv").read_text() == "earlier"


def test_python_applies_the_same_preprocessing(flatgrad, model):
    net, columns = fg.load("model.zip"), {"city": ["Rome", "Oslo"], "area": [45, 130]}
    for table in (columns, pl.DataFrame(columns), pd.DataFrame(columns), pl.DataFrame(columns).to_dicts()):
        assert predict_table(net, table).to_dict(as_series=False) == {"kind": ["loft", "house"]}
    assert predict_table(net, "homes.csv").rows() == list(map(tuple, flatgrad("predict model.zip homes.csv").rows[1:]))


def test_names_stay_text_in_csv_and_in_the_page(flatgrad, write):
    names = ["=1+1", "<script>alert(1)</script>", "[red]x", "-2"]
    write(
        "odd.csv", [["^a.*$", "<script>", "=SUM(A1)"], *([i % 4, "@x" * (1 + i % 2), names[i % 4]] for i in range(80))]
    )
    assert "'[red]x'" in flatgrad("train odd.csv --target =SUM(A1) --lr 0.05 --epochs 40").err
    rows = flatgrad("predict model.zip odd.csv --keep <script>").rows
    assert rows[:3] == [["<script>", "'=SUM(A1)"], ["'@x", "'=1+1"], ["'@x@x", names[1]]]
    assert rows[4][1] == "-2"
    assert flatgrad("predict model.zip odd.csv --json").json[0] == {"=SUM(A1)": "=1+1"}
    flatgrad("report model.zip odd.csv")
    page = Path("report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page


def test_terminal_codes_in_a_file_are_not_sent_to_the_terminal(flatgrad, write):
    write("odd.csv", [["a", "y"], *([i % 2, ["\x1b[2Jx", "y"][i % 2]] for i in range(20))])
    flatgrad("train odd.csv --target y --epochs 1")
    assert "\\x1b[2Jx" in flatgrad("evaluate model.zip odd.csv").out


def test_a_model_without_metadata_takes_columns_in_order_and_its_normalizer(flatgrad, plain, write):
    write("t.csv", [["a", "b", "y"], [12, 1, 0], [12, 3, 1], [9, 0, 0]])
    assert "takes 2 features, but t.csv has 3 columns" in flatgrad("predict plain.zip t.csv", code=1).err
    assert flatgrad("predict plain.zip t.csv --target y").rows == [["prediction"], ["0"], ["1"], ["1"]]
    assert flatgrad("predict plain.zip t.csv --ignore y --classes no,yes").rows[1:] == [["no"], ["yes"], ["yes"]]
    assert "Give --target" in flatgrad("evaluate plain.zip t.csv", code=1).err
    assert flatgrad("evaluate plain.zip t.csv --target y --json").json["confusion_matrix"] == [[1, 1], [0, 1]]
    assert flatgrad("train t.csv --target y --resume plain.zip --epochs 1 --json").json["epochs"] == 1
    assert flatgrad("report plain.zip t.csv --target y --json").json["evaluation"]["count"] == 3


def test_a_model_without_metadata_gets_no_guess_for_a_gap(flatgrad, plain, write):
    write("t.csv", [["a", "b"], [12, 1], [12, ""]])
    assert "row 3, column 'b': the value is missing" in flatgrad("predict plain.zip t.csv", code=1).err


def test_evaluate_names_a_class_that_the_model_lacks(flatgrad, model, write):
    write("new.csv", [["area", "city", "kind"], [45, "Rome", "loft"], [45, "Rome", "tent"]])
    assert (
        "row 3, column 'kind': 'tent' is none of the model's classes" in flatgrad("evaluate model.zip new.csv", 1).err
    )


def test_evaluate_and_report_show_the_figures_and_curves(flatgrad, model):
    assert "loft" in flatgrad("evaluate model.zip homes.csv").out
    assert flatgrad("evaluate model.zip homes.csv --json").json["accuracy"] == 1
    assert flatgrad("report model.zip --out page.html").out == "Wrote page.html\n"
    assert Path("page.html").read_text().count("<svg") >= 2


def test_new_data_must_have_the_units_of_training(flatgrad, write):
    header = ["mass", "fat", "y"]
    write("train.csv", [header, *([f"{i % 7} kg", f"{i % 5}%", i / 4] for i in range(20))])
    flatgrad("train train.csv --target y --epochs 1")
    write("pounds.csv", [header[:2], ["3 lb", "2%"]])
    assert "are in 'lb', but the model was trained on 'kg'" in flatgrad("predict model.zip pounds.csv", 1).err
    write("bare.csv", [header[:2], [3, 2]])
    assert "had percent signs in training" in flatgrad("predict model.zip bare.csv").err


def test_options_that_cannot_work_are_explained(flatgrad, homes):
    flatgrad("train homes.csv --target price --epochs 1")
    assert "--probabilities adds nothing" in flatgrad("predict model.zip homes.csv --probabilities").err
    assert "--resume needs the data" in flatgrad("train --resume model.zip", 1).err
    assert "repeat the option" in flatgrad("train homes.csv --target price --ignore id,kind", 1).err


def test_masked_steps_get_no_prediction(flatgrad):
    net = fg.MultiLayerNetwork([fg.RnnOutput(2, has_bias=False)], (2, None))
    net.param_table["0_W"][...] = np.eye(2)
    fg.save(net, "steps.zip")
    np.savez("steps.npz", x=[[[0, 0], [1, 1]], [[1, 1], [0, 0]]], mask=[[1, 0], [1, 1]])
    assert flatgrad("predict steps.zip steps.npz").rows[1:] == [["1", ""], ["0", "0"]]
    first = flatgrad("predict steps.zip steps.npz --probabilities --json").json[0]
    assert [name for name, value in first.items() if value is None] == ["prediction_1", "p(0)_1", "p(1)_1"]


def test_labels_may_be_a_column_of_text(flatgrad, write):
    np.save("x.npy", np.eye(6))
    write("labels.csv", [["kind"], *[["cat"], ["dog"]] * 3])
    assert flatgrad("train x.npy --labels labels.csv --epochs 1 --json").json["class_names"] == ["cat", "dog"]


def test_a_pandas_frame_may_mix_types_in_a_column(model):
    net = fg.load("model.zip")
    frame = pd.DataFrame({"area": [45, "130"], "city": ["Rome", "Oslo"]})
    assert predict_table(net, frame)["kind"].to_list() == ["loft", "house"]
    with pytest.raises(fg.DataError, match="no file"):
        predict_table(net, "absent.csv")
    with pytest.raises(fg.ConfigurationError, match="takes a network"):
        predict_table("model.zip", frame)


def test_python_takes_a_row_mixed_numbers_and_no_rows(flatgrad, homes):
    flatgrad("train homes.csv --target price --ignore kind --epochs 2 -q")
    net, frame = fg.load("model.zip"), pd.DataFrame({"area": [100, 100.5], "city": ["Oslo", "Rome"]})
    expected = predict_table(net, frame)["price"].to_list()
    assert predict_table(net, frame.iloc[1])["price"].to_list() == pytest.approx(expected[1:])
    assert predict_table(net, {"area": [100, 100.5], "city": frame["city"]})["price"].to_list() == expected
    late = [{"area": 100, "city": "Oslo"}] * 200 + [{"area": 100.5, "city": "Rome"}]
    assert predict_table(net, late)["price"][-1] == pytest.approx(expected[1])
    assert predict_table(net, frame[:0]).to_dict(as_series=False) == {"price": []}


def test_written_text_reads_back_and_the_guard_against_formulas_is_said(flatgrad, homes, write, tmp_path):
    notes = ["one\rtwo", "a\r\nb", 'say "hi", twice', "+47 555", "=1+1", "-5", ""]
    write("new.csv", [["note", "area", "city"], *([note, 50, "Oslo"] for note in notes)])
    flatgrad("train homes.csv --target kind --ignore price --epochs 1 -q")

    def kept():
        with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
            return [row[0] for row in csv.reader(file)][1:]

    assert "apostrophe" not in flatgrad("predict model.zip new.csv --keep note -o out.csv --no-guard-formulas").err
    assert kept() == notes
    assert (
        "2 cells, first '+47 555', got an apostrophe"
        in flatgrad("predict model.zip new.csv --keep note -o out.csv").err
    )
    assert kept() == [*notes[:3], "'+47 555", "'=1+1", *notes[5:]]


def test_new_dates_may_have_an_order_that_training_did_not_show(flatgrad, write):
    write("days.csv", [["day", "y"], *([f"2024-{n % 12 + 1:02}-{n % 28 + 1:02}", n % 12] for n in range(60))])
    flatgrad("train days.csv --target y --epochs 2 --layers 4")

    def predicted(*days, code=0):
        write("new.csv", [["day"], *([day] for day in days)])
        return flatgrad("predict model.zip new.csv", code)

    expected = predicted("2024-04-03", "2024-04-13").rows
    assert predicted("03.04.2024", "13.04.2024").rows == predicted("04/03/2024", "04/13/2024").rows == expected
    assert "could start with the day or the month" in predicted("03/04/2024", "05/04/2024", code=1).err
