"""Module paths that releases had. Their pickles name them, so they go on resolving."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVED = {
    "formats.limits": "core.limits",
    "layers.adapters": "layers.vertices.adapters",
    "layers.attention": "layers.sequence.attention",
    "layers.autoencoder": "layers.pretraining.autoencoder",
    "layers.combine": "layers.vertices.combine",
    "layers.convolution": "layers.spatial.convolution",
    "layers.pooling": "layers.spatial.pooling",
    "layers.reconstructions": "layers.pretraining.reconstructions",
    "layers.recurrent": "layers.sequence.recurrent",
    "layers.reshape": "layers.vertices.flatten",
    "layers.resize": "layers.spatial.resize",
    "layers.response_norm": "layers.spatial.response_norm",
    "layers.sequence": "layers.sequence.wrappers",
    "layers.sequence_vertices": "layers.vertices.temporal",
    "layers.spatial": "layers.spatial.base",
    "layers.variational": "layers.pretraining.variational",
    "layers.vertices": "layers.vertices.basic",
    "network.base": "network.network",
    "network.networks": "network.chain_and_graph",
    "params": "core.params",
    "training": "monitoring",
    "training.callbacks": "monitoring.callbacks",
    "training.callbacks.checkpoint": "monitoring.callbacks.checkpoint",
    "training.callbacks.early_stopping": "monitoring.callbacks.early_stopping",
    "training.callbacks.progress": "monitoring.callbacks.progress",
    "training.callbacks.tensorboard": "monitoring.callbacks.tensorboard",
    "training.callbacks.update_ratios": "monitoring.callbacks.update_ratios",
    "training.metrics": "metrics.results",
}
"""The module that now holds each one's names, all below `flatgrad`."""


def forwarding(path: str) -> Callable[[str], Any]:
    """A `__getattr__` for the module `path`. One that still exists, but has given names away, sets it itself."""

    def find(name: str) -> Any:
        home = "flatgrad." + MOVED[path.removeprefix("flatgrad.")]
        if not name.startswith("__") and name in (names := vars(importlib.import_module(home))):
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
        return ModuleSpec(name, self, is_package=True) if package == "flatgrad" and rest in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = forwarding(module.__name__)


sys.meta_path.append(_FormerModules())
