"""Java expressions written in Python, such as `java.DenseLayer.Builder().nOut(3).activation("TANH").build()`.

They are plain JSON until a `Jvm` runs them, so writing one needs no Java.
"""

from __future__ import annotations

import base64
from collections.abc import Callable
from typing import Any

import numpy as np

_JAVA_TYPES = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}


class Expression:
    """A Java value. Calling any method on it gives a longer expression."""

    def __init__(self, node: dict[str, Any]) -> None:
        self._node = node

    def __getattr__(self, method: str) -> Callable[..., Expression]:
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *args: Expression({"on": self._node, "call": method, "args": to_json(args)})


class JavaClass:
    """Call it for a constructor. Capitalized attributes are nested classes, and the others static methods."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *args: Any) -> Expression:
        return Expression({"new": self._name, "args": to_json(args)})

    def __getattr__(self, member: str) -> Any:
        if member.startswith("_"):
            raise AttributeError(member)
        if member[0].isupper():
            return JavaClass(f"{self._name}${member}" if self._name else member)
        return lambda *args: Expression({"static": self._name, "call": member, "args": to_json(args)})


java = JavaClass("")
"""DL4J's classes by their short names. For any other, use `JavaClass("full.Name")`."""


def configured(builder: Expression, **settings: Any) -> Expression:
    """`builder` after one call per setting. A tuple stands for several arguments."""
    for method, value in settings.items():
        builder = getattr(builder, method)(*(value if isinstance(value, tuple) else (value,)))
    return builder


def layer(name: str, *args: Any, **settings: Any) -> Expression:
    """`layer("DenseLayer", nOut=3)` is `new DenseLayer.Builder().nOut(3).build()`."""
    return configured(JavaClass(name).Builder(*args), **settings).build()


def chain(*layers: Expression, input_type: Expression | None = None, after: Any = None, **settings: Any) -> Expression:
    """A `MultiLayerConfiguration`. `settings` go to the network's builder, and the dict `after` to its `list()`."""
    builder = configured(java.NeuralNetConfiguration.Builder(), **settings).list(layers)
    if input_type is not None:
        builder = builder.setInputType(input_type)
    return configured(builder, **(after or {})).build()


def to_json(value: Any) -> Any:
    if isinstance(value, Expression):
        return value._node
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, dict):
        return {"pairs": to_json(list(value.items()))}
    if isinstance(value, np.ndarray):
        data = base64.b64encode(value.astype(">f8").tobytes()).decode()
        return {"shape": value.shape, "dtype": _JAVA_TYPES[value.dtype.name], "data": data}
    return value


def from_json(value: Any) -> Any:
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "handle" in value:
        return Expression(value)
    dtype = next((name for name, java_type in _JAVA_TYPES.items() if java_type == value["dtype"]), "float64")
    return np.frombuffer(base64.b64decode(value["data"]), ">f8").astype(dtype).reshape(value["shape"])
