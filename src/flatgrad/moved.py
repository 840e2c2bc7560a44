"""Module paths that releases had. Pickles and users' programs name them, so they go on resolving."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "formats.limits": ("core.limits",),
    "formats.torch.assembly": ("formats.drafting.assembly",),
    "formats.torch.draft": ("formats.drafting.draft",),
    "layers.adapters": ("layers.vertices.adapters",),
    "layers.attention": ("layers.sequence.attention",),
    "layers.autoencoder": ("layers.pretraining.autoencoder",),
    "layers.combine": ("layers.vertices.combine",),
    "layers.convolution": ("layers.spatial.convolution",),
    "layers.pooling": ("layers.spatial.pooling",),
    "layers.reconstructions": ("layers.pretraining.reconstructions",),
    "layers.recurrent": ("layers.sequence.recurrent",),
    "layers.reshape": ("layers.vertices.flatten",),
    "layers.resize": ("layers.spatial.resize",),
    "layers.response_norm": ("layers.spatial.response_norm",),
    "layers.sequence": ("layers.sequence.wrappers",),
    "layers.sequence_vertices": ("layers.vertices.temporal",),
    "layers.spatial": ("layers.spatial.base",),
    "layers.timeline": ("layers.sequence.timeline",),
    "layers.variational": ("layers.pretraining.variational",),
    "layers.vertices": ("layers.vertices.basic",),
    "layers.window": ("core.window",),
    "network.base": ("network.network",),
    "network.bounds": ("runtime.bounds",),
    "network.charts": ("display.charts",),
    "network.curves": ("network.history",),
    "network.display": ("network.summary",),
    "network.engine": ("runtime.engine",),
    "network.examples": ("runtime.intake",),
    "network.executor": ("runtime.recording",),
    "network.graph": ("graph.structure",),
    "network.networks": ("network.chain_and_graph",),
    "network.normalizing": ("runtime.normalizing",),
    "network.pieces": ("runtime.pieces",),
    "network.rewiring": ("graph.rewiring",),
    "network.runs": ("runtime.runs",),
    "network.segments": ("runtime.segments",),
    "network.state": ("runtime.state",),
    "network.tables": ("display.tables",),
    "ops": ("core.ops", "core.recorder"),
    "params": ("core.params",),
    "program": ("core.program", "core.pruning"),
    "settings": ("core.checks",),
    "tensor": ("core.tensor",),
}
"""The modules that now hold each one's names, all below `flatgrad`."""


def forwarding(path: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module `path`. One that still exists, but has given names away, sets it itself."""

    def find(name: str) -> Any:
        for home in () if name.startswith("__") else MOVED[path.removeprefix("flatgrad.")]:
            if name in (names := vars(importlib.import_module(f"flatgrad.{home}"))):
                return names[name]
        # A description that a pickle names may have moved on since.
        for kind in importlib.import_module("flatgrad.formats.classes").names() if name[0].isupper() else ():
            if kind.__name__ == name:
                return kind
        raise AttributeError(f"module {path!r} has no attribute {name!r}")

    return find


class _FormerModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "flatgrad" and rest in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarding(module.__name__)


sys.meta_path.append(_FormerModules())
