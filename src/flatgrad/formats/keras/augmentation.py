"""The layers that change images at random in training."""

from flatgrad.formats.dl4j.schema import Json
from flatgrad.formats.keras.call_context import CallContext, Seen, converts
from flatgrad.layers.spatial.random_changes import RandomChange, RandomFlip, RandomLevels, RandomWarp


def _range(context: CallContext, key: str, centre: float = 0, scale: float = 1) -> tuple[float, float]:
    """A single number reaches both ways."""
    given = context.get(key, float | tuple[float, float])
    low, high = sorted(given if isinstance(given, tuple) else (-given, given))
    return centre + low * scale, centre + high * scale


def _changed(context: CallContext, x: Seen, *layers: RandomChange) -> Seen:
    if len(x.tensor.shape) != 3:
        return Seen(context.lacking(x.tensor, "random change of what is no image"), x.mask)
    tensor = context.laid(
        x.tensor, first=context.is_first or not (context.file.is_last or "data_format" in context.spec.config)
    )
    for layer in layers:
        tensor = context.add(layer, tensor)
    return Seen(tensor, x.mask)


@converts("RandomCrop")
def _crop(context: CallContext, x: Seen) -> Seen:
    height, width = context.laid(x.tensor, first=context.is_first, rank=2).shape[1:]
    context.require(height=height, width=width)
    return x


@converts("RandomFlip")
def _flip(context: CallContext, x: Seen) -> Seen:
    mode = context.get("mode", str)
    if mode == "horizontal_and_vertical" and context.file.major < 3:  # Keras 3 tosses one coin for both
        return _changed(context, x, RandomFlip(), RandomFlip(horizontal=False, vertical=True))
    return _changed(context, x, RandomFlip(horizontal="horizontal" in mode, vertical="vertical" in mode))


@converts("RandomBrightness RandomContrast")
def _levels(context: CallContext, x: Seen) -> Seen:
    low, high = limits = context.get("value_range", tuple[float, float], (0.0, 255.0))
    if context.spec.kind == "RandomBrightness":
        return _changed(context, x, RandomLevels(brightness=_range(context, "factor", scale=high - low), limits=limits))
    factor = context.get("factor", float | tuple[float, float])
    less, more = factor if isinstance(factor, tuple) else (factor, factor)
    return _changed(context, x, RandomLevels(contrast=(1 - less, 1 + more), limits=limits))


@converts("RandomRotation RandomZoom RandomTranslation")
def _warp(context: CallContext, x: Seen) -> Seen:
    settings: Json = {
        "fill": context.get("fill_mode", str, "reflect"),
        "fill_value": context.get("fill_value", float, 0.0),
        "bilinear": context.get("interpolation", str, "bilinear") == "bilinear",
    }
    if context.spec.kind == "RandomRotation":
        settings["turns"] = _range(context, "factor")
    else:
        change, centre = ("zoom", 1) if context.spec.kind == "RandomZoom" else ("shift", 0)
        sides = (side for side in ("height", "width") if context.spec.config.get(f"{side}_factor") is not None)
        settings |= {f"{side}_{change}": _range(context, f"{side}_factor", centre) for side in sides}
    return _changed(context, x, RandomWarp(**settings))
