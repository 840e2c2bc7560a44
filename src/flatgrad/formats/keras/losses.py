"""The losses that `compile` was given, as the settings of output layers."""

import math
from dataclasses import replace
from typing import Any

from flatgrad.errors import UnsupportedError
from flatgrad.formats.dl4j.absent import lacking
from flatgrad.formats.dl4j.schema import Json, get
from flatgrad.formats.keras.call_context import Import
from flatgrad.formats.keras.keys import require_known
from flatgrad.formats.keras.objects import KerasObject, keras_object
from flatgrad.formats.keras.specs import decoded
from flatgrad.functions import keras_losses, losses
from flatgrad.functions.activations import Activation, Sigmoid, Softmax
from flatgrad.functions.losses import Loss
from flatgrad.layers.base import Shape

COMPILE_KEYS = (
    *("loss", "loss_weights", "optimizer", "optimizer_config"),
    # These change no weight.
    *("metrics", "weighted_metrics", "sample_weight_mode", "run_eagerly", "steps_per_execution", "jit_compile"),
)

_PLAIN: dict[str, type[Loss]] = {
    **dict.fromkeys(("meansquarederror", "mse"), losses.MSE),
    **dict.fromkeys(("meanabsoluteerror", "mae"), losses.MAE),
    **dict.fromkeys(("meanabsolutepercentageerror", "mape"), losses.MAPE),
    **dict.fromkeys(("meansquaredlogarithmicerror", "msle"), keras_losses.ClippedMSLE),
    **dict.fromkeys(("kullbackleiblerdivergence", "kldivergence", "kld"), keras_losses.ClippedKLD),
    **dict.fromkeys(("cosineproximity", "cosinesimilarity", "cosine"), losses.CosineProximity),
    "logcosh": losses.LogCosh,
    "poisson": keras_losses.PaddedPoisson,
    "hinge": losses.Hinge,
    "squaredhinge": losses.SquaredHinge,
    "categoricalhinge": keras_losses.CategoricalHinge,
}
_ENTROPY = "from_logits label_smoothing axis"

LOSS_KEYS = {
    **dict.fromkeys(_PLAIN, "axis"),
    **dict.fromkeys(("huber", "huberloss"), "delta"),
    **dict.fromkeys(("binarycrossentropy", "bce", "categoricalcrossentropy"), _ENTROPY),
    "sparsecategoricalcrossentropy": f"{_ENTROPY} ignore_class",
    "binaryfocalcrossentropy": f"{_ENTROPY} alpha gamma apply_class_balancing",
    "categoricalfocalcrossentropy": f"{_ENTROPY} alpha gamma",
    "sparsecategoricalfocalcrossentropy": f"{_ENTROPY} alpha gamma ignore_class",
    **dict.fromkeys(("dice", "tversky"), "alpha beta axis"),
}
LOSS_KEYS = {kind: f"{keys} reduction dtype fn" for kind, keys in LOSS_KEYS.items()}

_REDUCTIONS = {
    **dict.fromkeys(("auto", "mean", "sum_over_batch_size"), "mean"),
    "mean_with_sample_weight": "weighted_mean",
    "sum": "sum",
}
_OVER_CLASSES = (losses.MCXENT, losses.LogitCrossEntropy, losses.KLD, losses.CosineProximity)
_OVER_CLASSES_AT_ONCE = keras_losses.CategoricalHinge


def _for_output(given: Any, name: str, number: int) -> Any:
    if isinstance(given := decoded(given), dict) and "class_name" not in given:
        return given.get(name)
    return given[number] if isinstance(given, list) else given


def loss_weight(training: Json, name: str, number: int) -> float:
    weight = _for_output(training.get("loss_weights"), name, number)
    return 1.0 if weight is None else weight


def compiled_loss(training: Json, name: str, number: int) -> KerasObject | None:
    """None if the output has no loss."""
    if (given := _for_output(training["loss"], name, number)) is None:
        return None
    outer = keras_object(given)
    is_wrapper = outer.kind and "fn" in outer.config and outer.kind not in LOSS_KEYS
    return keras_object(outer.config["fn"])._replace(config=outer.config) if is_wrapper else outer


def head_settings(file: Import, given: KerasObject, activation: Activation, shape: Shape, is_masked: bool) -> Json:
    """For an output of this `shape` behind the `activation`. A loss that we lack refuses when it is computed."""
    try:
        require_known(file.training, COMPILE_KEYS, "argument of compile")
        if given.name in file.custom:
            reduction = _REDUCTIONS.get(given.config.get("reduction", "mean"))
            is_plain = reduction == "mean" and len(shape) == 1
            return {"loss": file.custom[given.name], "reduction": None if is_plain else reduction}
        given.require_known(LOSS_KEYS.get(given.kind))
        return _reduced(file, given.config, _loss(given, activation, len(shape)), shape, is_masked)
    except UnsupportedError as error:
        reason = (
            f"The model predicts, but cannot train with Keras's loss {given.name!r}. {error} Give from_keras another "
            f"as loss=, or one for it as custom={{{given.name!r}: ...}}."
        )
        return {"loss": lacking("loss", given.name, reason)}


def _loss(given: KerasObject, activation: Activation, rank: int) -> Loss:
    kind, config = given.kind, given.config
    from_logits = get(config, "from_logits", bool, False)
    if kind in _PLAIN:
        return _PLAIN[kind]()
    if kind.startswith("huber"):
        return losses.Huber(get(config, "delta", float, 1.0))
    if kind in ("dice", "tversky"):
        axes = get(config, "axis", int | list[int], None)
        listed = [axes] if isinstance(axes, int) else axes
        if listed is not None and sorted(axis % (rank + 1) for axis in listed) != list(range(1, rank + 1)):
            raise UnsupportedError("Its axis must be None, or all axes of an example.")
        alpha, beta = (get(config, key, float, 0.5) for key in ("alpha", "beta"))
        return keras_losses.Tversky(alpha, beta, over_batch=listed is None)
    if "focal" in kind:
        alpha, gamma = get(config, "alpha", float, 0.25), get(config, "gamma", float, 2.0)
        shared: Json = {"gamma": gamma, "from_logits": from_logits}
        if "categorical" in kind:
            return keras_losses.FocalXENT(alpha=alpha, **shared)
        return keras_losses.FocalBinaryXENT(alpha=alpha if config.get("apply_class_balancing") else None, **shared)
    if "categorical" in kind:
        if from_logits:
            return losses.LogitCrossEntropy()
        return losses.MCXENT(keras_losses.EPSILON) if activation == Softmax() else keras_losses.NormalizedXENT()
    if from_logits:
        return losses.LogitBinaryXENT()
    return losses.BinaryXENT(keras_losses.EPSILON) if activation == Sigmoid() else keras_losses.ClippedBinaryXENT()


def _reduced(file: Import, config: Json, loss: Loss, shape: Shape, is_masked: bool) -> Json:
    """Keras takes the mean over all steps and pixels, and mostly over the outputs, where our losses take the sum."""
    if (reduction := _REDUCTIONS.get(stated := config.get("reduction", "mean"))) is None:
        raise UnsupportedError(f"Its reduction {stated!r} gives no single number.")
    ignored = get(config, "ignore_class", int, None)
    settings = {"label_smoothing": get(config, "label_smoothing", float, 0.0), "ignore_class": ignored}
    if isinstance(loss, keras_losses.Tversky):
        if is_masked:
            raise UnsupportedError("It is supported for outputs without a mask.")
        return settings | {"loss": loss, "reduction": "sum" if reduction == "sum" and not loss.over_batch else None}
    is_over_classes = isinstance(loss, (*_OVER_CLASSES, _OVER_CLASSES_AT_ONCE))
    axis, channels = get(config, "axis", int, -1) % (len(shape) + 1), len(shape) if file.is_last else 1
    if axis != channels and (is_over_classes or is_masked or reduction != "mean"):
        raise UnsupportedError(f"Its axis must be that of the channels, {channels}.")
    # DL4J has weights per output and no reductions, so a fixed factor goes there.
    is_fixed = reduction == "mean" and None not in shape and not is_masked and ignored is None
    is_fixed &= len(shape) == 1 or not isinstance(loss, _OVER_CLASSES_AT_ONCE)
    width, *space = (size or 1 for size in shape)
    count = (1 if is_over_classes or loss.averaged else width) * (math.prod(space) if is_fixed else 1)
    weighted = loss if count == 1 else replace(loss, weights=(1 / count,) * width)
    return settings | {"loss": weighted, "reduction": None if is_fixed else reduction}
