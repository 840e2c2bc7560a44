"""Follows the calls of a Keras model from its inputs to its outputs, and converts each."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np

from flatgrad.errors import FlatgradError, FormatError, UnsupportedError
from flatgrad.formats.dl4j.schema import Json, located
from flatgrad.formats.importing.graph_builder import SymbolicTensor, channels_first, channels_last
from flatgrad.formats.keras import attention, augmentation, basic, keys, sequences, spatial  # noqa: F401
from flatgrad.formats.keras.call_context import CONVERTERS, CallContext, Import, Seen
from flatgrad.formats.keras.operations import operation_name
from flatgrad.formats.keras.specs import Ref, Spec, Topology, refs_in, with_refs
from flatgrad.formats.keras.variables import coefficients
from flatgrad.layers.activity import ActivityPenalty
from flatgrad.layers.base import Layer, Vertex

CallKey = tuple[str, int]


@contextmanager
def odd_settings() -> Iterator[None]:
    """A configuration is free-form JSON, so any value may be of any type."""
    try:
        with np.errstate(all="ignore"):
            yield
    except FlatgradError:
        raise
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FormatError(f"Its settings, weights and inputs do not fit together ({error!r:.200}).") from error


def replacement_for(spec: Spec, custom: Mapping[str, Any]) -> Any:
    return custom.get(spec.name, custom.get(spec.saved_as))


def _kind(spec: Spec) -> str:
    return operation_name(spec.kind) if spec.kind.startswith(("ops.", "tf.")) else spec.kind


def require_supported(spec: Spec, custom: Mapping[str, Any]) -> None:
    if replacement_for(spec, custom) is not None:
        return
    # Older files do not say whose a class is, and many users have called theirs Attention.
    is_foreign = spec.is_foreign or (spec.kind == "Attention" and "use_scale" not in spec.config)
    if spec.topology and (is_foreign or spec.saved_as not in ("Sequential", "Functional", "Model")):
        raise UnsupportedError(
            f"{spec.title} is a subclass, whose Python code may predict or train its own way. If it does not, save "
            "keras.Model(model.inputs, model.outputs)."
        )
    if not spec.topology and (is_foreign or _kind(spec) not in CONVERTERS):
        reason = (
            "holds Python code, which is never run"
            if spec.kind == "Lambda"
            else "is a custom layer, or one that is not supported"
        )
        raise UnsupportedError(
            f"{spec.title} {reason}. Supply a layer for it, as in custom={{{spec.name!r}: flatgrad.Scale(2)}}."
        )
    with located(spec.title):
        keys.check_precision(spec)
        keys.check_settings(_kind(spec), spec.config)


class Walk:
    def __init__(self, file: Import) -> None:
        self.file = file

    def model(self, topology: Topology, inputs: list[Seen], mode: bool | None = None) -> list[Seen]:
        """`mode` is the `training` that the model is called with, or None for that of `fit` or `predict`."""
        values = {ref[:2]: [x] for ref, x in zip(topology.inputs.values(), inputs, strict=True)}
        modes, _ = self._modes(topology, mode)

        def value(ref: Ref) -> Seen:
            if ref[:2] not in values:
                raise FormatError(f"It reads from {ref.layer!r}, which is missing.")
            return values[ref[:2]][ref.tensor]

        for key, (spec, args, kwargs) in topology.nodes.items():
            given = {name: item for name, item in with_refs(kwargs, value).items() if name != "training"}
            values[key] = self.call(spec, with_refs(args, value), given, modes[key])
        return list(map(value, topology.outputs.values()))

    def _modes(self, topology: Topology, mode: bool | None) -> tuple[dict[CallKey, bool | None], bool | None]:
        """The `training` of each call, and the one that the model leaves behind.

        Keras 3.0 to 3.15 override what a call was given. In 3.16, it also holds for all calls that run after it.
        """
        release = self.file.release
        modes: dict[CallKey, bool | None] = dict.fromkeys(topology.nodes, mode)
        if release == (3, 16):
            for key in _running_order(topology):
                spec, _, kwargs = topology.nodes[key]
                modes[key] = mode = bool(kwargs["training"]) if "training" in kwargs else mode
                mode = self._modes(spec.topology, mode)[1] if spec.topology else mode
        elif not (3,) <= release < (3, 16):
            stated = {key: node.kwargs.get("training") for key, node in topology.nodes.items()}
            modes |= {key: bool(training) for key, training in stated.items() if training is not None}
        return modes, mode

    def call(self, spec: Spec, args: list[Any], kwargs: Json, mode: bool | None) -> list[Seen]:
        file, entries = self.file, self.file.builder.entries
        context, before = CallContext(file, spec, self.call, mode), len(entries)
        with located(spec.title), odd_settings():
            file.builder.begin(spec.name.replace("/", "_"), spec, is_frozen=spec in file.frozen)
            if (mask := kwargs.get("mask")) is not None and spec.kind != "Softmax":
                args = [_with_masks(context, args[0], mask), *args[1:]]
            if (replacement := replacement_for(spec, file.custom)) is not None:
                given = {name: item for name, item in kwargs.items() if not name.endswith("mask")}
                results = [_custom(context, replacement, _tensors([args, given]))]
            else:
                results = _with_activity(context, self._converted(context, args, kwargs))
        for name in islice(reversed(entries), len(entries) - before):
            file.calls.setdefault(name, (spec, mode))
        return results

    def _converted(self, context: CallContext, args: list[Any], kwargs: Json) -> list[Seen]:
        spec, kind = context.spec, _kind(context.spec)
        if kind.startswith("ops."):
            keys.check_settings(kind, kwargs)
        else:
            keys.require_known(kwargs, keys.call_arguments(kind), "call's argument")
            kwargs = {name: item for name, item in kwargs.items() if item is not None}
        if spec.topology:
            return self.model(spec.topology, _tensors(args), context.mode)
        result = CONVERTERS[kind](context, *args, **kwargs)
        return (
            [Seen(result)] if isinstance(result, SymbolicTensor) else [result] if isinstance(result, Seen) else result
        )


def _running_order(topology: Topology) -> list[CallKey]:
    """As Keras runs the calls: by falling distance from the outputs."""
    nodes, finished, seen = topology.nodes, list[CallKey](), set[CallKey]()
    parents = {key: [ref[:2] for ref in refs_in([node.args, node.kwargs])] for key, node in nodes.items()}
    pending = [(ref[:2], False) for ref in reversed(topology.outputs.values())]
    while pending:
        key, is_finished = pending.pop()
        if is_finished:
            finished.append(key)
        elif key in nodes and key not in seen:
            seen.add(key)
            pending += [(key, True), *((parent, False) for parent in reversed(parents[key]))]
    depths, layer_depths = dict[CallKey, int](), dict[str, int]()
    for key in reversed(finished):
        depth = depths[key] = layer_depths[key[0]] = max(depths.get(key, 0), layer_depths.get(key[0], 0))
        depths.update((parent, max(depth + 1, depths.get(parent, 0))) for parent in parents[key])
    return sorted((key for key in depths if key in nodes), key=lambda key: -depths[key])


def _tensors(value: Any) -> list[Seen]:
    if isinstance(value, Seen):
        return [value]
    parts = (
        [value[key] for key in sorted(value)] if isinstance(value, dict) else value if isinstance(value, list) else []
    )
    return [tensor for part in parts for tensor in _tensors(part)]


def _with_masks(context: CallContext, inputs: Any, masks: Any) -> Any:
    """A call's first argument with the masks that it was given by name. Both are tensors, or lists or dicts of them."""
    if isinstance(inputs, Seen):
        return context.with_mask(inputs, masks[0] if isinstance(masks, list) else masks)
    if isinstance(inputs, dict):
        return {key: _with_masks(context, item, masks.get(key)) for key, item in inputs.items()}
    listed = masks if isinstance(masks, list) else [masks]
    return [_with_masks(context, item, listed[i] if i < len(listed) else None) for i, item in enumerate(inputs)]


def _with_activity(context: CallContext, results: list[Seen]) -> list[Seen]:
    """Behind the penalty on a layer's output."""
    spec, release = context.spec, context.file.release
    given = spec.config.get("activity_regularizer")
    if spec.kind == "ActivityRegularization":
        given = {"class_name": "L1L2", "config": {key: spec.config.get(key) for key in ("l1", "l2")}}
    if not given or (spec in context.file.stepped and release >= (3,)):  # there, Keras 3 leaves it out
        return results
    (y, mask), *others = results
    try:
        if others or spec.kind == "MultiHeadAttention":
            raise UnsupportedError("It is supported for layers with one result.")
        per_batch = (3,) <= release < (3, 14) or (release < (2, 4) and "tf" not in context.file.version)
        y = context.add(ActivityPenalty(*coefficients(given), per_batch), y)
    except UnsupportedError:
        y = context.lacking(y, "activity_regularizer", in_any_mode=True)
    return [Seen(y, mask), *others]


def _custom(context: CallContext, replacement: Any, inputs: list[Seen]) -> Seen:
    made = (
        replacement
        if isinstance(replacement, Vertex)
        else replacement(context.spec.config, list(context.spec.weights.values()))
    )
    vertex, weights = made if isinstance(made, tuple) else (made, {})
    tensors = [context.laid(x.tensor, first=not context.file.is_last) for x in inputs]
    shapes = [tensor.shape for tensor in tensors]
    if isinstance(vertex, Layer) and context.spec.weights and not weights:
        weights = {
            spec.key: w for spec, w in zip(vertex.param_specs(*shapes), context.spec.weights.values(), strict=True)
        }
    axes = (channels_last if context.file.is_last else channels_first)(len(vertex.output_shape(*shapes)))
    y = context.add(vertex, *tensors, axes=axes, **weights)
    return Seen(y, inputs[0].mask if y.shape[1:] == shapes[0][1:] else None)
