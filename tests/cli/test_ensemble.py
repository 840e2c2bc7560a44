"""A table's default model, through its three doors."""

import io
import pickle
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

import flatgrad as fg
from flatgrad.sklearn import TableClassifier, TableRegressor
from flatgrad.tables.ensemble import members
from flatgrad.tables.ensemble.merging import ENSEMBLE
from flatgrad.tables.reading import dates

pytestmark = pytest.mark.xdist_group("ensemble")


def rides(rows=600, seed=0):
    """The count follows from the hour, the shop and the wind, with noise of deviation 1."""
    rng = np.random.default_rng(seed)
    when = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(24 * 300, size=rows), "h")
    shop, wind = rng.integers(45, size=rows), rng.normal(size=rows).round(2)
    count = 10 * (abs(when.hour - 12) < 5) + 4 * (shop % 2) - 2 * wind + rng.normal(size=rows)
    columns = {"when": when, "shop": [f"s{n}" for n in shop], "wind": np.where(wind == 0, np.nan, wind)}
    return pd.DataFrame(columns | {"sky": rng.choice(["sun", "rain"], rows)}), pd.Series(count, name="count")


@pytest.fixture(scope="module")
def model():
    return TableRegressor().fit(*rides())


def test_dates_and_many_categories_are_learned_and_intervals_cover(model):
    x, y = rides(1000, 1)
    low, high = model.predict_interval(x, coverage=0.9).T
    assert np.sqrt(np.mean((model.predict(x) - y) ** 2)) < 1.6
    assert 0.87 < np.mean((low <= y) & (y <= high)) < 0.96
    assert x.columns[np.argsort(model.feature_importances_)[[0, -1]]].tolist() == ["sky", "when"]


def test_the_command_gives_the_same_model(model, flatgrad):
    x, y = rides()
    x.assign(count=y).to_csv("rides.csv", index=False)
    summary = flatgrad("train rides.csv --target count --json --threads 1").json
    np.testing.assert_allclose(fg.load("model.zip").params, model.network_.params, atol=1e-4)
    assert summary["constant"]["rmse"] == pytest.approx(y.std(ddof=0))
    assert flatgrad("predict model.zip rides.csv --interval 0.9").rows[0] == ["count", "count low", "count high"]
    flatgrad("report model.zip rides.csv")
    assert all(words in Path("report.html").read_text("utf-8") for words in ("Column importance", "not held out"))


def test_every_form_of_new_rows_gives_the_same_answer(model):
    x = rides(40, 2)[0]
    x.loc[0, "wind"] = np.nan
    expected = model.predict(x)
    for rows in (x[x.columns[::-1]], pl.DataFrame(x.to_dict("list")), x[:3], x.iloc[0], x[:2].to_dict("records")):
        got = fg.predict_table(model.network_, rows)["count"]
        np.testing.assert_allclose(got, expected[: len(got)], atol=1e-4)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(x), expected)
    with pytest.warns(fg.FlatgradWarning, match="far outside"):
        assert model.predict(x[:1].assign(wind=-1e4)) <= 2 * rides()[1].max()  # a trend ends after one more range


def test_onnx_takes_raw_columns(model):
    runtime, x, file = pytest.importorskip("onnxruntime"), rides(40, 2)[0], io.BytesIO()
    x.loc[0, ["wind", "shop"]] = np.nan, "new"
    fg.to_onnx(model.network_, file, raw_columns=True)
    given = {"when": x.when.astype("datetime64[s]").to_numpy().astype(float), "wind": x.wind.to_numpy("f")}
    given |= {name: x[name].to_numpy(object) for name in ("shop", "sky")}
    (outputs,) = runtime.InferenceSession(file.getvalue()).run(None, given)
    np.testing.assert_allclose(outputs[:, 0], model.predict(x), atol=1e-3)


def test_text_labels_in_their_own_type_and_cross_validation():
    rng = np.random.default_rng(0)
    y, filler = rng.random(300) < 0.5, rng.choice(["the parcel", "my order", "a box", "this thing"], (300, 3))
    x = pl.DataFrame(
        {
            "note": [
                f"{' '.join(f)} {n} was {'lovely' if k else 'broken'}"
                for n, (f, k) in enumerate(zip(filler, y, strict=True))
            ]
        }
    )
    assert cross_val_score(make_pipeline(TableClassifier()), x, y, cv=2).min() > 0.95
    fitted = TableClassifier().fit(x, y)
    assert fitted.predict(x).dtype == bool
    with pytest.raises(fg.UnsupportedError, match="'note'"):
        fg.to_onnx(fitted.network_, io.BytesIO(), raw_columns=True)


@pytest.mark.thorough
def test_the_summary_shows_a_rare_class_that_is_missed_and_a_giveaway(flatgrad):
    rng = np.random.default_rng(0)
    y = np.arange(300) % 20 == 0
    pd.DataFrame({"a": rng.random(300), "refund": y * 9.5, "fraud": np.where(y, "yes", "no")}).to_csv(
        "t.csv", index=False
    )
    assert "'refund' alone" in flatgrad("train t.csv --target fraud").err
    printed = flatgrad("train t.csv --target fraud --ignore refund --epochs 5").out
    assert "A constant guess has accuracy: 95.00%" in printed
    assert "'yes' 0.0%" in printed
    weighted = flatgrad("train t.csv --target fraud --ignore refund --epochs 5 --class-weight yes=200 --json").json
    assert weighted["recall"]["yes"] > 0.9


@pytest.mark.thorough
def test_groups_and_times_keep_validation_honest():
    rng = np.random.default_rng(0)
    person = np.arange(400) // 10
    x = pd.DataFrame({"person": person, "height": rng.random(40)[person], "day": np.arange(400) * 1.5})
    y = rng.normal(size=40)[person]
    ways = ({"ignore": "person"}, {"split_by_group": "person"}, {"split_by_time": "day"})
    shuffled, by_group, by_time = (TableRegressor(**way).fit(x, y).validation_["r2"] for way in ways)
    assert shuffled > 0.7 > 0.3 > max(by_group, by_time)


@pytest.mark.parametrize(
    ("loss", "weigh", "expected"), [("quantile:0.9", False, np.log(10)), ("tweedie", False, 1), ("mse", True, 2)]
)
@pytest.mark.thorough
def test_losses_and_weights_find_their_statistic(loss, weigh, expected):
    rng = np.random.default_rng(0)
    x, y = rng.random((3000, 1)), rng.exponential(size=3000)
    fitted = TableRegressor(loss=loss).fit(x, y, sample_weight=y if weigh else None)
    assert fitted.predict(x).mean() == pytest.approx(expected, rel=0.12)


def test_huber_passes_over_outliers():
    x = np.linspace(0, 1, 300)[:, None]
    y = x[:, 0] + 1000 * (np.arange(300) % 30 == 0)
    assert np.median(abs(TableRegressor(loss="huber").fit(x, y).predict(x) - x[:, 0])) < 0.1


@pytest.mark.thorough
def test_ctrl_c_saves_what_resume_goes_on_from(flatgrad, monkeypatch):
    x, y = rides(300)
    x.assign(count=y).to_csv("rides.csv", index=False)
    train, calls = members.train, []

    def interrupted(*arguments):
        train(*arguments)
        calls.append(len(calls) == 1 and signal.raise_signal(signal.SIGINT))

    with monkeypatch.context() as patch:
        patch.setattr(members, "train", interrupted)
        assert "--resume model.checkpoint.zip" in flatgrad("train rides.csv --target count --threads 1", 130).err
    first = flatgrad("train rides.csv --resume model.checkpoint.zip --json").json
    again = flatgrad("train rides.csv --resume model.zip --epochs 2 --json").json
    assert first["validation_rows"] == 300
    assert again["validation"]["rmse"] <= 1.02 * first["validation"]["rmse"] < 0.6 * y.std()


def test_a_time_limit_of_nothing_still_gives_a_model():
    x, y = rides(100)
    with pytest.warns(fg.FlatgradWarning, match="time limit"):
        fitted = TableRegressor(time_limit=0).fit(x, y)
    assert len(ENSEMBLE.of(fitted.network_).parts) == 1
    assert np.isfinite(fitted.predict(x)).all()


@pytest.mark.parametrize(
    "text",
    ["2024-03-09 18:00", "2024-03-09T18:00:00+02:00", "09.03.2024 18:00", "9 March 24, 6:00 PM", "Mar 9, 2024 18:00"],
)
def test_spellings_of_a_date(text):
    (days,) = dates.read_days(pl.Series([text]), day_first=True)
    assert days == (pd.Timestamp("2024-03-09 18:00") - pd.Timestamp("2000-01-01")) / pd.Timedelta(days=1)
    assert [dates.calendar(days, part) for part in ("weekday", "hour")] == [5, 18]
