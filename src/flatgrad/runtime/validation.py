"""Users' arrays, checked against a graph and named by the port that each one feeds."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from flatgrad.data.batching import (
    Batch,
    as_numbers,
    as_rows,
    blanked,
    check_finite,
    check_mask,
    check_weights,
    checked_sparse,
    hidden_by,
)
from flatgrad.data.columns import ColumnNames, column_names, in_order
from flatgrad.data.normalizers import columns_of
from flatgrad.errors import ConfigurationError, DataError, ShapeError
from flatgrad.functions.activations import LogSoftmax, Softmax
from flatgrad.functions.losses import (
    MCXENT,
    LogitCrossEntropy,
)
from flatgrad.graph.structure import Graph
from flatgrad.layers.base import Shape
from flatgrad.layers.output import Head
from flatgrad.layers.vertices.flatten import Flatten, Unflatten
from flatgrad.runtime.indices import embedding_sizes, exact_count, integer_ports
from flatgrad.runtime.sparse import sparse_ports, stays_sparse

Examples = dict[str, np.ndarray]
"""Arrays by port, "role/name". The roles are x, mask, y (dense labels), classes, label_mask and sample_weight."""

UserArrays: TypeAlias = ArrayLike | Mapping[str, ArrayLike | None] | None
"""An array, frame or sparse matrix; for several inputs or outputs, a list or dict of them."""

BatchLayout = tuple[tuple[str, tuple[int, ...]], ...]
"""The ports of a batch with their shapes: all that a program depends on."""


class Normalizer(Protocol):
    """What a network asks of `net.normalizer`. Arrays are channels first; `index` counts the inputs or the outputs."""

    def normalize_input(self, index: int, x: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray: ...

    def normalize_label(self, index: int, y: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
        """`y` itself if labels are not normalized."""

    def restore_label(self, index: int, y: np.ndarray) -> np.ndarray:
        """The inverse of `normalize_label`."""


def layout_of(examples: Examples, rows: int | None = None) -> BatchLayout:
    if rows is None:
        return tuple([(port, array.shape) for port, array in examples.items()])
    return tuple([(port, (rows, *array.shape[1:])) for port, array in examples.items()])


def count_rows(examples: Examples) -> int:
    return len(next(iter(examples.values())))


def count_labelled(examples: Examples) -> int:
    """What a loss is a mean over: the rows of the first labels, which a reshape may make other than the features'."""
    return next(len(array) for port, array in examples.items() if port.startswith(("y/", "classes/")))


def fits(sizes: Shape, wanted: Shape) -> bool:
    """Whether an example's sizes are the wanted ones, where None stands for any size but 0."""
    if len(sizes) != len(wanted):
        return False
    return all(size == goal or (size and goal is None) for size, goal in zip(sizes, wanted, strict=True))


def by_name(role: str, given: object, names: Iterable[str], *, required: bool) -> dict[str, Any]:
    """A user's array, or dict or list of arrays, as a dict in the network's order."""
    names = list(names)
    if not isinstance(given, Mapping):
        if given is None and not required:
            return {}
        if len(names) == 1 and given is not None:
            return {names[0]: given}
        if isinstance(given, list | tuple) and len(given) == len(names) and any(map(np.ndim, given)):
            return by_name(role, dict(zip(names, given, strict=True)), names, required=required)
        if role == "sample_weight":
            return dict.fromkeys(names, given)
        wanted = "an array" if len(names) == 1 else f"a dict with the keys {names}"
        raise DataError(f"{role} must be {wanted}, but is {type(given).__name__}.")
    present = {name: given[name] for name in names if given.get(name) is not None}
    if set(given) - set(names) or (required and len(present) < len(names)):
        raise DataError(f"{role} must have the keys {names}, but has {list(given)}.")
    return present


class InputValidator:
    """Turns batches into `Examples` for one graph. Arrays keep the user's axis order.

    Attributes:
        column_names: Those of the first frames that were trained on, by port.
        loss_is_assumed: Whether the model was imported without a loss, and no labels have confirmed ours yet.
        normalizer: The network's. Where training has given no names, frames are matched to those that it was fitted on.
    """

    def __init__(self, graph: Graph, dtype: np.dtype, channels_last: bool) -> None:
        self.graph, self.dtype, self.channels_last = graph, dtype, channels_last
        self.shapes_for = lru_cache(64)(lambda shapes: graph.shapes_for(dict(zip(graph.inputs, shapes, strict=True))))
        self.column_names: dict[str, list[str]] = {}
        self.loss_is_assumed = False
        self.normalizer: Normalizer | None = None
        self._places = {
            f"{role}/{name}": (role, index)
            for role, names in (("x", graph.inputs), ("y", graph.outputs))
            for index, name in enumerate(names)
        }
        self.index_limits = {name: min(sizes) for name, sizes in embedding_sizes(graph).items()}
        self.integer_ports = integer_ports(graph, dtype)

    def outer(self, shape: Shape) -> Shape:
        """An example's shape in the user's axis order."""
        return (*shape[1:], shape[0]) if self.channels_last else shape

    def inner(self, shape: Shape) -> Shape:
        return (shape[-1], *shape[:-1]) if self.channels_last else shape

    def shapes(self, examples: Examples) -> dict[str, Shape]:
        """The shape of every input and vertex for these examples."""
        given = [(examples.get("x/" + name), shape) for name, shape in self.graph.inputs.items()]
        return self.shapes_for(tuple([shape if x is None else self.inner(x.shape[1:]) for x, shape in given]))

    def trained_columns(self) -> ColumnNames:
        return {self._places[port]: names for port, names in self.column_names.items() if port in self._places}

    @contextmanager
    def learning_columns(self, batch: Batch, *, normalize: bool, is_first: bool) -> Iterator[None]:
        """Take the names of a training batch's columns, and keep them unless the batch is then refused.

        Arrays have the order of the normalizer that they go through. So has a network that is trained already.
        """
        known, found = self.column_names, {}
        scaled = columns_of(self.normalizer) if normalize else {}
        for role, given, names in (("x", batch.x, self.graph.inputs), ("y", batch.y, self.graph.heads)):
            for name, values in by_name(role, given if names else None, names, required=False).items():
                if (port := f"{role}/{name}") not in known:
                    own, fitted = column_names(values), scaled.get(self._places[port])
                    if columns := (own or fitted) if is_first else (fitted or own):
                        found[port] = columns
        self.column_names = known | found
        try:
            yield
        except BaseException:
            self.column_names = known
            raise

    def numbers(self, title: str, port: str, values: ArrayLike) -> np.ndarray:
        if hasattr(values, "columns"):
            place = self._places[port]
            values = in_order(title, values, (columns_of(self.normalizer) | self.trained_columns()).get(place))
        if self.integer_ports and self.integer_ports & {port, "classes/" + port.removeprefix("y/")}:
            _check_unrounded(title, values)
            return as_numbers(title, values, np.dtype(np.float64))  # exact, and it can show fractions and gaps
        return as_numbers(title, values, self.dtype)

    def for_port(self, port: str, array: np.ndarray) -> np.ndarray:
        """Checked values in the type that programs load."""
        return np.ascontiguousarray(array, np.int64 if port in self.integer_ports else self.dtype)

    def features(
        self, x: UserArrays, mask: UserArrays = None, *, keep_sparse: bool = False, any_length: bool = False
    ) -> Examples:
        inputs, examples = self.graph.inputs, Examples()
        masks = {} if mask is None else self._factors("mask", mask, inputs)
        for name, values in by_name("x", x, inputs, required=True).items():
            is_sparse = keep_sparse and not masks and hasattr(values, "indptr") and values.shape[1:] == inputs[name]
            if is_sparse and values.shape[0] and stays_sparse(self.graph, name) and np.isfinite(values.data).all():
                examples |= sparse_ports(name, checked_sparse("x", values).tocsr(), self.dtype)
            else:
                examples["x/" + name] = self._input(name, values, masks.get("mask/" + name), any_length)
        examples |= masks
        if len(examples) > 1:
            _check_rows(examples)
        return examples

    def some_features(
        self, x: UserArrays, mask: UserArrays = None, *, keep_sparse: bool = False, any_length: bool = False
    ) -> Examples:
        """`features`, with at least one row. With `any_length`, sequences may be parts of those of a fixed length."""
        examples = self.features(x, mask, keep_sparse=keep_sparse, any_length=any_length)
        if not count_rows(examples):
            raise DataError("x has no rows. Give at least one example.")
        return examples

    def labelled(self, batch: Batch, *, keep_sparse: bool = False) -> Examples:
        if not self.graph.heads:
            raise ConfigurationError(
                f"The network cannot be trained or scored: no output among {list(self.graph.outputs)} has a loss. "
                "End it with an output layer, such as Output or LossLayer."
            )
        examples = self.some_features(batch.x, batch.mask, keep_sparse=keep_sparse)
        shapes, factors = self.shapes(examples), self._factors("label_mask", batch.label_mask, self.graph.heads)
        padding = [mask for port, mask in examples.items() if port.startswith("mask/")]
        for name, values in by_name("y", batch.y, self.graph.heads, required=True).items():
            if self.graph.heads[name].ignore_class is not None:
                factors |= self._without_ignored(name, values, shapes[name], factors.get("label_mask/" + name))
            role, labels = self._labels(name, values, shapes[name], factors.get("label_mask/" + name), padding)
            examples[f"{role}/{name}"] = self.for_port(f"{role}/{name}", labels)
        examples |= factors | self._factors("sample_weight", batch.sample_weight, self.graph.heads)
        if not self.graph.changes_batch:
            _check_rows(examples)
        return examples

    def _without_ignored(self, name: str, values: ArrayLike, shape: Shape, mask: np.ndarray | None) -> Examples:
        """A label mask that also hides the class indices which stand for no label."""
        y, space = self.numbers("y", "y/" + name, values), shape[1:]
        if y.shape[1:] not in (space, self.outer((1, *space))):
            return {}
        counts = (y != self.graph.heads[name].ignore_class).reshape(len(y), *(space or (1,))).astype(self.dtype)
        if mask is not None:
            if mask.shape not in (counts.shape, (len(y), 1)):
                raise ShapeError(f"With ignore_class, label_mask must have shape {counts.shape}, but has {mask.shape}.")
            counts *= mask.reshape(mask.shape + (1,) * (counts.ndim - mask.ndim))
        return {"label_mask/" + name: counts}

    def _factors(self, role: str, given: UserArrays, names: Iterable[str]) -> Examples:
        factors = {}
        for name, values in by_name(role, given, names, required=False).items():
            array = as_rows(role, values, self.dtype)
            (check_mask if role == "mask" else check_weights)(role, array)
            factors[f"{role}/{name}"] = array[:, None] if array.ndim == 1 else array
        return factors

    def _input(self, name: str, values: ArrayLike, mask: np.ndarray | None, any_length: bool) -> np.ndarray:
        shape = self.graph.inputs[name]
        shape = (shape[0], None) if any_length and len(shape) == 2 else shape
        title = "x" if len(self.graph.inputs) == 1 else f"Input {name!r}"
        x, wanted = self.numbers(title, "x/" + name, values), self.outer(shape)
        if x.shape[1:] != wanted:
            x = self._reshaped(name, x, wanted)
            if not fits(x.shape[1:], wanted):
                if fits(np.shape(values), wanted) and None not in wanted:
                    raise ShapeError(
                        f"The network takes a batch of examples of shape {wanted}, but {title} has shape "
                        f"{np.shape(values)}. For a single example, add an axis in front: x[None]."
                    )
                raise ShapeError(
                    f"The network takes examples of shape {wanted}, but {title} has shape {np.shape(values)}. "
                    f"Reshape it to (batch, {', '.join(map(str, wanted))}), or build the network for that shape."
                )
        hidden = hidden_by(mask, x.shape, self.channels_last)
        if (
            hidden is not None and self.graph.reads_padding
        ):  # as in DL4J, but what could be no data is still passed over
            hidden = hidden & _is_unusable(x, self.index_limits.get(name))
        x = check_finite(title, blanked(x, hidden))
        if name in self.index_limits:
            _check_indices(f"{title} feeds an embedding, so it", x, self.index_limits[name])
        return self.for_port("x/" + name, x)

    def _reshaped(self, name: str, x: np.ndarray, wanted: Shape) -> np.ndarray:
        """Accept a missing axis of size 1, and as DL4J does, either side of a reshape that follows the input."""
        if x.ndim == len(wanted) and wanted[0] == 1 and not self.channels_last:
            return x[:, None]
        if x.ndim == len(wanted) and wanted[-1] == 1:
            return x[..., None]
        for reshape in (node.preprocessor for node in self.graph.nodes.values() if name in node.inputs):
            is_image = isinstance(reshape, Unflatten) and x.shape[1:] == reshape.shape and not self.channels_last
            is_flat = isinstance(reshape, Flatten) and reshape.channels_last == self.channels_last and x.ndim == 2
            if (is_image or is_flat) and None not in wanted and math.prod(x.shape[1:]) == math.prod(wanted):
                return x.reshape(len(x), *wanted)
        return x

    def _labels(
        self, name: str, values: ArrayLike, shape: Shape, mask: np.ndarray | None, padding: list[np.ndarray]
    ) -> tuple[str, np.ndarray]:
        """Without a `mask` of their own, labels of padded steps are passed over if they could be no labels."""

        def visible(y: np.ndarray, limit: int | None) -> np.ndarray:
            hidden = hidden_by(mask, y.shape, self.channels_last)
            steps = next((array for array in padding if array.shape == (len(y), *(space or [1]))), None)
            if mask is None and (hidden := hidden_by(steps, y.shape, self.channels_last)) is not None:
                hidden = hidden & _is_unusable(y, limit)
            return check_finite(title, blanked(y, hidden))

        title = "y" if len(self.graph.heads) == 1 else f"y[{name!r}]"
        y = self.numbers(title, "y/" + name, values)
        width, space = self.graph.heads[name].loss_function.label_width(shape[0]), shape[1:]
        dense = self.outer((width, *space))
        if y.shape[1:] == dense or (width == 1 and y.shape[1:] == space):
            y = visible(y.reshape(-1, *dense), None)
            check_single_output(name, self.graph.heads[name], shape[0], y)
            return "y", y
        if y.shape[1:] in (space, self.outer((1, *space))):
            y = visible(y.reshape(-1, *self.outer((1, *space))), width).reshape(-1, *space)
            is_own = self.graph.heads[name].loss_function.usual_activation is None
            reason = " and its loss defines no other label_width" if is_own else ""
            _check_indices(f"{title} has no axis for the {width} outputs{reason}, so it", y, width)
            return "classes", y
        as_values, as_classes = (", ".join(map(str, ("batch", *sizes))) for sizes in (dense, space))
        raise ShapeError(
            f"Output {name!r} takes labels of shape ({as_values}), or class indices of shape ({as_classes}), "
            f"but {title} has shape {y.shape}."
        )


def check_single_output(name: str, head: Head, width: int, y: np.ndarray) -> None:
    """An output layer's defaults are for several classes. With one unit, they would silently learn nothing."""
    is_for_classes = isinstance(vars(head).get("activation"), Softmax | LogSoftmax) or isinstance(
        head.loss_function, MCXENT | LogitCrossEntropy
    )
    if width == 1 and is_for_classes and y.size and y.min() != y.max():
        raise ConfigurationError(
            f"Output {name!r} has one unit, but softmax and mcxent, the defaults, need one per class. For regression, "
            'give activation="identity", loss="mse"; for two classes, activation="sigmoid", loss="xent".'
        )


def _is_unusable(values: np.ndarray, limit: int | None) -> np.ndarray:
    """Not finite or, given a `limit`, not an index below it."""
    return ~np.isfinite(values) if limit is None else (values < 0) | (values >= limit) | (values != np.floor(values))


def _check_indices(subject: str, values: np.ndarray, limit: int) -> None:
    wrong = _is_unusable(values, limit)
    if wrong.any():
        place = tuple(np.argwhere(wrong)[0])
        found = str(values[place]).removesuffix(".0")
        raise DataError(f"{subject} must hold whole numbers from 0 to {limit - 1}, but row {place[0]} has {found}.")


def _check_unrounded(title: str, values: ArrayLike) -> None:
    array = np.asarray(values)
    if array.dtype.kind == "f" and (array >= (exact := exact_count(array.dtype))).any():
        raise DataError(f"{title} holds indices as {array.dtype}, which rounds those from {exact:,} on. Give integers.")


def _check_rows(examples: Examples) -> None:
    if len({len(array) for array in examples.values()}) > 1:
        counts = ", ".join(f"{port.replace('classes/', 'y/')} has {len(array)}" for port, array in examples.items())
        raise ShapeError(f"All arrays must have one row per example, but {counts}.")
