"""A table model's figures, ranges, intervals, thresholds and explanations hold on new rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.metrics import f1_score, precision_score, roc_auc_score

import flatgrad as fg
from flatgrad.sklearn import TableClassifier, TableRegressor
from flatgrad.tables.answers.findings import FINDINGS
from flatgrad.tables.answers.intervals import Intervals, TargetErrors
from flatgrad.tables.answers.thresholds import choose_threshold
from flatgrad.tables.ensemble import members

pytestmark = pytest.mark.xdist_group("table answers")


@pytest.fixture(scope="module", autouse=True)
def _three_recipes():
    """Two of networks and one of trees, to halve the time."""
    portfolio = members.portfolio
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(members, "portfolio", lambda *arguments: portfolio(*arguments)[::2])
        yield


def flats(rows, seed, areas=(30, 120)):
    """The rent is 10 a square metre, and 200 more in Oslo."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"area": rng.uniform(*areas, rows), "town": rng.choice(["Oslo", "Rome"], rows)})
    x["noise"] = rng.random(rows)
    return x, pd.Series(10 * x.area + 200 * (x.town == "Oslo") + rng.normal(0, 10, rows), name="rent")


@pytest.fixture(scope="module")
def rents():
    x, y = flats(400, 0)
    y[7] = 99_999_999
    with pytest.warns(fg.FlatgradWarning, match="1 outlier of up to 99999999"):
        return TableRegressor(random_state=np.random.RandomState(0)).fit(x, y)


def test_one_wild_target_spoils_nothing(rents):
    x, y = flats(500, 1)
    assert np.std(rents.predict(x) - y) == pytest.approx(10, rel=0.25) == rents.validation_["rmse"]


@pytest.mark.filterwarnings("ignore:.*far outside")
def test_a_trend_goes_on_and_the_interval_widens(rents):
    x = pd.DataFrame({"area": [75, 170, 10, 900, -200], "town": "Rome", "noise": 0.5})
    np.testing.assert_allclose(rents.predict(x[:3]), [750, 1700, 100], atol=60)
    low, high = rents.predict_interval(x).T
    assert ((low <= 10 * x.area) & (10 * x.area <= high))[:4].all()
    assert high[0] - low[0] < 60
    assert low[4] == rents.predict(x)[4] == 0


def test_explanations_add_up_and_credit_the_right_columns(rents, flatgrad):
    x = flats(30, 2)[0].set_axis(range(100, 130))
    parts = rents.explain(x)
    assert (parts.columns.tolist(), parts.index.tolist()) == ([*x, "baseline"], x.index.tolist())
    np.testing.assert_allclose(parts.sum(axis=1), rents.predict(x), rtol=1e-5)
    expected = np.column_stack(
        [10 * (x.area - 75), np.where(x.town == "Oslo", 100, -100), 0 * x.noise, 850 + 0 * x.area]
    )
    np.testing.assert_allclose(parts, expected, atol=45)
    np.testing.assert_allclose(rents.explain(x[3:4]), parts[3:4], atol=1e-2)
    with pytest.warns(fg.FlatgradWarning):
        fg.save(rents.network_, "model.zip")
    x.to_csv("new.csv", index=False)
    heading, *rows = flatgrad("predict model.zip new.csv --explain").rows
    assert heading == ["rent", "effect(area)", "effect(town)", "effect(noise)", "baseline"]
    np.testing.assert_allclose(np.array(rows, float)[:, 1:], parts, atol=1e-2)


def test_the_report_plots_the_effects(rents, tmp_path):
    area, town = (FINDINGS.of(rents.network_).effects[name] for name in ("area", "town"))
    assert np.polyfit(area.values, area.answers["rent"], 1)[0] == pytest.approx(10, rel=0.03)
    by_town = dict(zip(town.values, town.answers["rent"], strict=True))
    assert by_town["Oslo"] - by_town["Rome"] == pytest.approx(200, rel=0.05)
    assert ">Oslo<" in fg.write_report(rents.network_, tmp_path / "page.html").read_text("utf-8")


@pytest.mark.filterwarnings("ignore")
def test_resuming_learns_new_ranges_of_inputs_and_targets(rents, flatgrad):
    fg.save(rents.network_, "model.zip")
    x, y = flats(400, 3, (100, 400))
    x.assign(rent=y + 500).to_csv("new.csv", index=False)
    flatgrad("train new.csv --resume model.zip")
    pd.DataFrame({"area": [150, 250, 390], "town": "Rome", "noise": 0.5}).to_csv("ask.csv", index=False)
    answer = flatgrad("predict model.zip ask.csv")
    np.testing.assert_allclose(np.array(answer.rows[1:], float)[:, 0], [2000, 3000, 4400], rtol=0.03)
    assert "far outside" not in answer.err


def test_a_forecast_has_the_trend_and_paydays_and_is_validated_on_later_rows(flatgrad):
    days = pd.date_range("2021-01-01", periods=800)
    truth = 100 + 0.3 * np.arange(800) + 40 * days.day.isin([1, 15])
    table = pd.DataFrame({"date": days, "sold": truth + np.random.default_rng(0).normal(0, 3, 800)})
    table[:730].to_csv("past.csv", index=False)
    assert "on the latest 146 examples by 'date'" in flatgrad("train past.csv --target sold").out
    forecast = fg.predict_table(fg.load("model.zip"), table[730:], interval=0.9).to_numpy()
    np.testing.assert_allclose(forecast[:, 0], truth[730:], atol=10)
    assert np.mean((forecast[:, 1] < table.sold[730:]) & (table.sold[730:] < forecast[:, 2])) > 0.85


@pytest.mark.parametrize("flags", ["--epochs 10", "--layers 32 --epochs 30"])
def test_neither_trainer_promises_to_forecast_a_random_walk(flatgrad, flags):
    walk = np.random.default_rng(0).normal(size=400).cumsum()
    pd.DataFrame({"day": pd.date_range("2024-01-01", periods=400), "level": walk}).to_csv("walk.csv", index=False)
    summary = flatgrad(f"train walk.csv --target level --json {flags}").json
    assert (summary["later_by"], summary["validation_rows"], summary["refit"]) == ("day", 80, True)
    assert summary["validation"]["r2"] < 0.3
    assert summary["constant"]["rmse"] == pytest.approx(walk[320:].std())


def test_intervals_cover_in_each_fifth_and_follow_a_column():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.random(24_000), rng.random(24_000) < 0.3, rng.random(24_000)])
    mean = np.exp(3 + 2 * x[:, 0])
    y = mean * rng.lognormal(0, np.where(x[:, 1], 0.6, 0.15))
    intervals = Intervals([TargetErrors.of(x[:4000], range(3), y[:4000], mean[:4000])])
    low, high = intervals.ends(x, mean[:, None], 0.9)[:, 0].T
    covered = pd.Series((low <= y) & (y <= high))[4000:]
    for groups in ((x[4000:, 0] * 5).astype(int), x[4000:, 1]):
        np.testing.assert_allclose(covered.groupby(groups).mean(), 0.9, atol=0.03)
    assert low.min() == 0


def risks(rows, seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(rows, 8)), columns=list("abcdefgh"))
    return x, np.where(rng.random(rows) < 1 / (1 + np.exp(2.5 - 1.5 * x.a)), "fraud", "ok")


def test_repeated_rows_promise_no_more_and_the_threshold_serves_its_metric():
    (x, y), (new_x, new_y) = risks(600, 0), risks(5000, 1)
    model = TableClassifier(threshold_for="f1").fit(pd.concat([x, x]), np.tile(y, 2))
    probabilities, predicted = model.predict_proba(new_x), model.predict(new_x)
    assert model.validation_["roc_auc"] == pytest.approx(roc_auc_score(new_y == "ok", probabilities[:, 1]), abs=0.05)
    np.testing.assert_array_equal(predicted == "fraud", probabilities[:, 0] >= model.threshold_)
    assert f1_score(new_y, predicted, pos_label="fraud") > f1_score(new_y == "fraud", probabilities[:, 0] > 0.5) + 0.05
    assert fg.predict_table(model.network_, new_x)["the target"].to_list() == predicted.tolist()
    assert fg.evaluate(model.network_, new_x.to_numpy(), (new_y == "ok") * 1).accuracy == model.score(new_x, new_y)
    for label, column in ((None, 1), ("fraud", 0)):
        np.testing.assert_allclose(model.explain(new_x[:5], label).sum(axis=1), probabilities[:5, column], atol=1e-5)


def test_thresholds_agree_with_a_search():
    rng = np.random.default_rng(0)
    scores = rng.random(60).round(2)
    y, both = (rng.random(60) < scores) * 1, np.column_stack([1 - scores, scores])
    best = choose_threshold("f1", y, both, None, ["0", "1"])
    assert f1_score(y, scores >= best.probability) == max(f1_score(y, scores >= cut) for cut in set(scores))
    least = min(cut for cut in set(scores) if y[scores >= cut].mean() >= 0.8)
    chosen = scores >= choose_threshold("precision:0.8", y, both, None, ["no", "yes"]).probability
    assert precision_score(y, chosen) >= 0.8
    assert y[chosen].sum() == y[scores >= least].sum()


def test_an_eval_set_gives_the_figures():
    (x, y), (other, truth) = flats(150, 0), flats(60, 1)
    model = TableRegressor(ignore=[2]).fit(x, y, eval_set=[(other[other.columns[::-1]], truth + 100)])
    assert model.validation_["rmse"] == pytest.approx(
        np.sqrt(np.mean((model.predict(other) - truth - 100) ** 2)), rel=0.05
    )
    assert (model.explain(other[:2])["noise"] == 0).all()


def test_a_time_limit_too_short_to_learn_in_is_said_and_sparse_rows_are_taken():
    x = sparse.random(60, 3, 0.5, "csr", random_state=0)
    with pytest.warns(fg.FlatgradWarning, match="time limit of 0 seconds .* Raise time_limit="):
        assert TableRegressor(time_limit=0).fit(x, np.arange(60.0)).predict(x).shape == (60,)


@pytest.mark.parametrize(
    ("arguments", "eval_set", "message"),
    [
        ({"threshold_for": "auc"}, None, "names no metric"),
        ({"categorical": [8]}, None, "positions below 8"),
        ({}, (risks(2, 0)[0], ["ok", "new"]), "eval_set has the label 'new'"),
        ({}, risks(3, 0)[0], "one pair"),
    ],
)
def test_a_wrong_argument_is_explained(arguments, eval_set, message):
    with pytest.raises(fg.FlatgradError, match=message):
        TableClassifier(**arguments).fit(*risks(100, 0), eval_set=eval_set)
