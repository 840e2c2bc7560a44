import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import flatgrad as fg
from tests.monitoring.support import X, Y, classifier

AWKWARD = ["<script>alert(1)</script>", "=1+1", '_$x$ "猫" {a}']


class Page(HTMLParser):
    """The tags, attributes and texts of some HTML. `drawn` holds the texts inside charts."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.texts, self.drawn = [], [], [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        if text.strip():
            (self.drawn if self.lasttag == "text" else self.texts).append(text)


def report(tmp_path, net, *data, **options):
    return Page(fg.write_report(net, tmp_path / "report.html", *data, **options).read_text("utf-8"))


def awkward_network():
    first, second, third = AWKWARD
    vertices = {second: (fg.Dense(8, "tanh"), first), third: (fg.Output(3), second)}
    net = fg.ComputationGraph({first: 4}, vertices, [third], updater=fg.Adam(0.01), seed=0)
    net.metadata["class_names"] = AWKWARD
    return net


def test_a_saved_model_gets_a_whole_page_on_which_names_stay_text(tmp_path):
    net = awkward_network()
    net.fit(X, Y, epochs=5, validation_data=(X, Y), callbacks=[fg.UpdateRatios()])
    fg.save(net, tmp_path / "model.zip")
    page = report(tmp_path, fg.load(tmp_path / "model.zip"), X, Y, title=AWKWARD[0])
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for name, value in page.attributes if name.endswith(("href", "src")))
    assert {*AWKWARD, "Confusion matrix", f"{(net.predict(X).argmax(1) == Y).mean():.4f}"} <= set(page.texts)
    assert {"training", "validation", "=1+1 Dense W", f"{AWKWARD[2]} Output W"} <= set(page.drawn)


def test_a_model_without_curves_or_data(tmp_path):
    net = classifier()
    page = report(tmp_path, net)
    assert "Dense" in page.texts
    assert page.texts.count("UpdateRatios") == 2
    assert "epoch" in report(tmp_path, net, history=net.fit(X, Y, epochs=3)).drawn


def test_regression_shows_residuals(tmp_path):
    net = fg.MultiLayerNetwork([fg.Output(2, "identity", "mse")], 4, seed=0)
    page = report(tmp_path, net, X, X[:, :2], names=["$x$", "<b>"])
    assert {"predicted $x$", "predicted <b>"} <= set(page.drawn)
    assert "b" not in page.tags


def test_many_classes_show_the_most_frequent_mistakes(tmp_path):
    net = fg.MultiLayerNetwork([fg.LossLayer("softmax", "mcxent")], 50)
    texts = report(tmp_path, net, np.eye(50)[[7, 7, 3, 9]], [41, 41, 3, 2]).texts
    start = texts.index("Most frequent mistakes")
    assert texts[start + 4 : start + 11] == ["41", "7", "2", "2", "9", "1", "By class"]


def test_damaged_curves_are_named(tmp_path):
    net = classifier()
    net.metadata["training_curves"] = {"score": [[1, "low"]]}
    with pytest.raises(fg.FormatError, match="training curves are damaged"):
        report(tmp_path, net)


def test_notebook_displays():
    net = awkward_network()
    history = net.fit(X, Y, epochs=3, validation_data=(X, Y))
    for shown in (net, fg.evaluate(net, X, Y)):
        page = Page(shown._repr_html_())
        assert "script" not in page.tags
        assert set(AWKWARD) <= set(page.texts)
    page = Page(history._repr_html_())
    assert {"training", "validation", "epoch"} <= set(page.drawn)
    assert f"{history.validation_scores[-1]:.4g}" in page.texts
    assert "iteration" in Page(net.fit(X, Y, max_steps=1)._repr_html_()).drawn
    assert "No updates" in net.fit(X, Y, epochs=0)._repr_html_()


def test_without_matplotlib_a_history_is_a_table_and_a_report_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    net = classifier()
    page = Page(net.fit(X, Y, epochs=2, callbacks=[fg.UpdateRatios()])._repr_html_())
    assert "table" in page.tags
    assert "svg" not in page.tags
    with pytest.raises(fg.MissingExtraError, match=r"\[report\]"):
        report(tmp_path, net)


def test_a_missing_folder_is_a_clear_error(tmp_path):
    with pytest.raises(fg.FlatgradError, match=r"Cannot write .*report\.html"):
        fg.write_report(classifier(), tmp_path / "absent" / "report.html")
