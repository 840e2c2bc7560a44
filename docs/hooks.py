"""The pages that MkDocs generates: the README as the front page, the examples, and the API reference."""

import inspect
import json
import re
from importlib.util import find_spec
from pathlib import Path

from mkdocs.structure.files import File, InclusionLevel

import flatgrad as fg

ROOT = Path(__file__).parent.parent

TOPICS = {
    "Networks": ("network", "runtime", "graph"),
    "Common layers": ("layers",),
    "Image layers": ("layers.spatial",),
    "Sequence layers": ("layers.sequence",),
    "Vertices": ("layers.vertices",),
    "Autoencoders": ("layers.pretraining",),
    "Activations, losses and initializers": ("functions",),
    "Updaters": ("updaters",),
    "Data": ("data", "auto", "tables"),
    "Training tools": ("monitoring", "network.callback", "network.profiling", "network.transfer", "network.generating"),
    "Files": ("formats", "distributed"),
    "Writing a layer": ("core", "expr", "layers.base", "layers.context"),
    "Errors": ("errors",),
}
"""A public name goes to the topic with the longest prefix of its module."""

FRONT_DOORS = {
    "scikit-learn": "flatgrad.sklearn",
    "PyTorch": "flatgrad.torch",
    "Spark": "flatgrad.spark",
    "torchrun": "flatgrad.distributed",
}
RECORDING = ("flatgrad.layers.context.Context", "flatgrad.core.ops.Ops", "flatgrad.core.tensor.Tensor")
"""Classes that a layer is handed, and need not import."""


def _entry(path, heading, **options):
    return f"::: {path}\n    options: {json.dumps({'heading': heading, 'toc_label': heading} | options)}\n"


def _topic_of(path):
    prefixes = [(prefix, topic) for topic, own in TOPICS.items() for prefix in own]
    matching = [(len(prefix), topic) for prefix, topic in prefixes if f"{path}.".startswith(f"flatgrad.{prefix}.")]
    return max(matching)[1]


def _reference():
    """The entries of each topic."""
    pages = {topic: [] for topic in TOPICS}
    for name in sorted(fg.__all__, key=str.lower):
        value = getattr(fg, name)
        path = value.__name__ if inspect.ismodule(value) else f"{value.__module__}.{value.__name__}"
        pages[_topic_of(path)].append(_entry(path, f"fg.{name}", inherited_members=value is fg.Network))
    for path in RECORDING:
        pages[_topic_of(path)].append(_entry(path, path.rpartition(".")[2]))
    return pages | {topic: [_entry(path, path)] for topic, path in FRONT_DOORS.items() if find_spec(path)}


def _address(topic):
    return f"reference/{topic.lower().replace(',', '').replace(' ', '-')}.md"


def on_config(config):
    config.nav.append({"API reference": [_address(topic) for topic in _reference()]})


def on_files(files, config):
    pages = {_address(topic): "\n".join([f"# {topic}\n", *entries]) for topic, entries in _reference().items()}
    pages["index.md"] = (ROOT / "README.md").read_text(encoding="utf-8").replace("](docs/", "](")
    for address, content in pages.items():
        files.append(File.generated(config, address, content=content))
    for path in ROOT.glob("examples/*.py"):
        content = f"# {path.name}\n\n```python\n{path.read_text(encoding='utf-8')}```\n"
        address = f"examples/{path.name}.md"
        files.append(File.generated(config, address, content=content, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, **_):
    """In the repository, pages link to the examples' own files."""
    return re.sub(r"\]\(\.\./(examples/\w+\.py)\)", r"](\1.md)", markdown)
