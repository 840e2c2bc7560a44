"""Gives each layer its arrays. Keras stores them by position, so what a layer has must be known from its settings."""

import re
from collections import Counter
from collections.abc import Callable

import numpy as np

from flatgrad.errors import FormatError, UnsupportedError
from flatgrad.formats.dl4j.schema import located
from flatgrad.formats.keras.files import NOT_FOLLOWED, Named, Weights
from flatgrad.formats.keras.legacy import gate_names, upgraded_weights
from flatgrad.formats.keras.specs import Spec

STATISTICS = ("moving_mean", "moving_variance", "mean", "variance", "count")
_ADVICE = "Is it the weights file of this model? If a class of your own has the name of one of Keras's, pass custom=."

_NOT_OF_A_LAYER = re.compile(r"(^|/)_?(optimizer|\w*metrics?|\w*loss_tracker|compiled?_\w+|\w*generator|states)/")
"""Paths of numbers that change no weight or prediction."""

IsCustom = Callable[[Spec], bool]


def weight_names(spec: Spec) -> list[str]:
    """In Keras's order. What a layer keeps in a part of itself has that part's attribute in front."""

    def unless_off(key: str, name: str) -> list[str]:
        return [name] if spec.config.get(key, True) else []

    kind, bias = spec.kind, unless_off("use_bias", "bias")
    if re.fullmatch(r"Dense|(Depthwise)?Conv[123]D(Transpose)?|LocallyConnected[12]D", kind):
        return ["kernel", *bias]
    if re.fullmatch("SeparableConv[12]D", kind):
        return ["kernel", "pointwise_kernel", *bias]
    if re.fullmatch("SimpleRNN|LSTM|GRU|ConvLSTM[12]D", kind):
        return gate_names(kind, spec.config) or [f"cell/{name}" for name in ("kernel", "recurrent_kernel", *bias)]
    if re.fullmatch("(Batch|Layer|Group)Normalization", kind):
        moving = STATISTICS[:2] if kind == "BatchNormalization" else ()
        return [*unless_off("scale", "gamma"), *unless_off("center", "beta"), *moving]
    if kind == "MultiHeadAttention":
        parts = ("query", "key", *["gate"] * bool(spec.config.get("use_gate")), "value", "output")
        return [f"{part}_dense/{name}" for part in parts for name in ("kernel", *bias)]
    if kind in ("Attention", "AdditiveAttention"):
        has_scale, has_gain = spec.config.get("use_scale"), spec.config.get("score_mode") == "concat"
        return ["scale"] * bool(has_scale) + ["concat_score_weight"] * has_gain
    if kind == "Normalization" and spec.config.get("mean") is None:
        return list(STATISTICS[2:])
    return {"Embedding": ["embeddings"], "PReLU": ["alpha"], "RMSNormalization": ["scale"]}.get(kind, [])


def attach(model: Spec, weights: Weights, is_custom: IsCustom, major: int) -> None:
    """Fill in the `weights` of every layer. A custom layer gets all of its arrays, under their own names."""
    if weights.by_layer is None:
        _by_path(model, "", weights.by_path, is_custom, set())
        used = {path for spec in model.walk() for path in spec.paths.values()}
        if unused := [path for path in weights.by_path if path not in used and not _NOT_OF_A_LAYER.search(path)]:
            raise UnsupportedError(
                f"No layer has a use for the weight {unused[0]!r}. If the model is quantized, save it before "
                f"quantize(). {_ADVICE}"
            )
    else:
        _by_layer(model, weights.by_layer, is_custom, major)
    for spec in model.walk():
        if spec.weights and not is_custom(spec):
            with located(spec.title):
                spec.weights = upgraded_weights(spec.kind, spec.config, spec.weights)


def _by_path(spec: Spec, folder: str, arrays: dict[str, np.ndarray], is_custom: IsCustom, seen: set[Spec]) -> None:
    if spec in seen:
        return
    seen.add(spec)
    if is_custom(spec):
        paths = sorted((path for path in arrays if path.startswith(folder)), key=lambda path: (len(path), path))
        spec.paths = {path.removeprefix(folder): path for path in paths}
        spec.weights = {name: arrays[path] for name, path in spec.paths.items()}
        return
    counts: Counter[str] = Counter()
    for name in weight_names(spec):
        part = "".join(name.rpartition("/")[:2])
        if (path := f"{folder}{part}vars/{counts[part]}") not in arrays:
            raise FormatError(f"{spec.title} needs the weight {path!r}, which is not there. {_ADVICE} {NOT_FOLLOWED}")
        spec.weights[name], spec.paths[name] = arrays[path], path
        counts[part] += 1
    for attribute, inner in spec.wrapped.items():
        _by_path(inner, f"{folder}{attribute}/", arrays, is_custom, seen)
    for layer in spec.topology.layers if spec.topology else ():
        if not layer.kind.startswith("ops."):  # layers are numbered by class, whatever their names
            stem = _snake_case(layer.saved_as)
            _by_path(layer, f"{folder}layers/{stem}{f'_{counts[stem]}' * bool(counts[stem])}/", arrays, is_custom, seen)
            counts[stem] += 1


def _snake_case(name: str) -> str:
    """As Keras does it: "Conv2D" gives "conv2d", and "PReLU" gives "p_re_lu"."""
    return re.sub("(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name)).lower()


def _by_layer(model: Spec, stored: dict[str, list[Named]], is_custom: IsCustom, major: int) -> None:
    layers = [
        layer
        for layer in model.children
        if any(weight_names(spec) or (is_custom(spec) and layer.name in stored) for spec in layer.walk())
    ]
    if len(layers) != len(stored):
        raise FormatError(
            f"The model has {len(layers)} layers with weights, but there are weights for {len(stored)}: "
            f"{list(stored)!r:.200}. {_ADVICE}"
        )
    # Keras goes by position, as a file of weights may be from a twin of the model whose layers have other names.
    names = [layer.name for layer in layers]
    for layer, name in zip(layers, names if set(names) == set(stored) else stored, strict=True):
        with located(layer.title):
            _share_out(layer, stored[name], is_custom, major)


def _share_out(layer: Spec, stored: list[Named], is_custom: IsCustom, major: int) -> None:
    """Divide one list of weights among a layer and those inside it."""
    for spec in filter(is_custom, layer.walk()):
        spec.weights = {name: array for name, array in stored if spec is layer or spec.name in name.split("/")}
        stored = [named for named in stored if named.name not in spec.weights]
    slots = [(spec, name) for spec in layer.walk() if not is_custom(spec) for name in weight_names(spec)]
    if any(spec.config.get("lora_rank") for spec, _ in slots):
        raise UnsupportedError("Its lora_rank is supported in .keras files only, which hold the merged kernel.")
    if len(slots) != len(stored):
        raise FormatError(f"It needs {len(slots)} weights, but there are {len(stored)}. {_ADVICE}")
    trained_first = sorted(slots, key=lambda slot: slot[1] in STATISTICS or not slot[0].config.get("trainable", True))
    if major >= 3 and layer.config.get("trainable") is False:  # then it lists none as trained, whatever is inside it
        trained_first = slots
    # A few releases list the weights of a nested model layer by layer instead.
    is_mean = ["moving_mean" in named.name for named in stored]
    fitting = (order for order in (trained_first, slots) if [name == "moving_mean" for _, name in order] == is_mean)
    for (spec, name), named in zip(next(fitting, trained_first), stored, strict=True):
        spec.weights[name] = named.array
