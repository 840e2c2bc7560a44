"""The layers that change images at random in training."""

from flatgrad.formats.dl4j.schema import Json
from flatgrad.formats.keras.call_context import CallContext, Seen, converts
from flatgrad.layers.spatial.random_changes import RandomChange, RandomFlip, RandomLevels, RandomWarp


def _range(site: CallContext, key: str, centre: float = 0, scale: float = 1) -> tuple[float, float]:
    """A single number reaches both ways."""
    given = site.get(key, float | tuple[float, float])
    low, high = sorted(given if isinstance(given, tuple) else (-given, given))
    return centre + low * scale, centre + high * scale


def _changed(site: CallContext, x: Seen, *layers: RandomChange) -> Seen:
    if len(x.wire.shape) != 3:
        return Seen(site.lacking(x.wire, "random change of what is no image"), x.mask)
    wire = site.laid(x.wire, first=site.is_first or not (site.file.is_last or "data_format" in site.spec.config))
    for layer in layers:
        wire = site.add(layer, wire)
    return Seen(wire, x.mask)


@converts("RandomCrop")
def _crop(site: CallContext, x: Seen) -> Seen:
    height, width = site.laid(x.wire, first=site.is_first, rank=2).shape[1:]
    site.require(height=height, width=width)
    return x


@converts("RandomFlip")
def _flip(site: CallContext, x: Seen) -> Seen:
    mode = site.get("mode", str)
    if mode == "horizontal_and_vertical" and site.file.major < 3:  # Keras 3 tosses one coin for both
        return _changed(site, x, RandomFlip(), RandomFlip(horizontal=False, vertical=True))
    return _changed(site, x, RandomFlip(horizontal="horizontal" in mode, vertical="vertical" in mode))


@converts("RandomBrightness RandomContrast")
def _levels(site: CallContext, x: Seen) -> Seen:
    low, high = limits = site.get("value_range", tuple[float, float], (0.0, 255.0))
    if site.spec.kind == "RandomBrightness":
        return _changed(site, x, RandomLevels(brightness=_range(site, "factor", scale=high - low), limits=limits))
    factor = site.get("factor", float | tuple[float, float])
    less, more = factor if isinstance(factor, tuple) else (factor, factor)
    return _changed(site, x, RandomLevels(contrast=(1 - less, 1 + more), limits=limits))


@converts("RandomRotation RandomZoom RandomTranslation")
def _warp(site: CallContext, x: Seen) -> Seen:
    settings: Json = {
        "fill": site.get("fill_mode", str, "reflect"),
        "fill_value": site.get("fill_value", float, 0.0),
        "bilinear": site.get("interpolation", str, "bilinear") == "bilinear",
    }
    if site.spec.kind == "RandomRotation":
        settings["turns"] = _range(site, "factor")
    else:
        change, centre = ("zoom", 1) if site.spec.kind == "RandomZoom" else ("shift", 0)
        sides = (side for side in ("height", "width") if site.spec.config.get(f"{side}_factor") is not None)
        settings |= {f"{side}_{change}": _range(site, f"{side}_factor", centre) for side in sides}
    return _changed(site, x, RandomWarp(**settings))
