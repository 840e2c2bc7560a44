"""Runs the Python in the README and the manual, and follows their links. tests/spark runs the page on Spark."""

import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import flatgrad as fg
from tests.formats.dl4j.support import array_bytes, as_from_java, saved, small_network
from tests.support import ROOT, code_of

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
RUN_HERE = [page for page in PAGES if code_of(page) and page.name != "spark.md"]


@dataclass(frozen=True)
class Gain(fg.Layer):
    pass


def a_model_from_java():
    Path("model.zip").write_bytes(as_from_java(saved(small_network())))
    return {"fg": fg, "x": np.ones((3, 5)), "y": np.arange(3)}


def a_class_and_a_data_set():
    Path("train.bin").write_bytes(b"\x03" + array_bytes(np.ones((3, 4))) + array_bytes(np.eye(3)))
    return {"Gain": Gain}


GIVEN = {"coming-from-dl4j.md": a_model_from_java, "files.md": a_class_and_a_data_set}
"""Makes the files, and returns the names, that a page expects its reader to have."""


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
@pytest.mark.thorough
def test_code_runs(page, tmp_path, monkeypatch):
    blocks = code_of(page)
    for extra, sign in (("torch", "torch"), ("pyspark", "spark")):
        if any(sign in block for block in blocks) and importlib.util.find_spec(extra) is None:
            pytest.skip(f"{extra} is not installed")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__} | GIVEN.get(page.name, dict)()
    for block in blocks:
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
