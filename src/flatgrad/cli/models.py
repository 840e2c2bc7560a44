"""Opening a model for a command."""

from pathlib import Path
from typing import Any

import flatgrad as fg
from flatgrad.cli.options import ModelOptions
from flatgrad.data.normalizers import ImageScaler
from flatgrad.errors import ConfigurationError
from flatgrad.formats.keras.files import is_keras
from flatgrad.network.network import Network


def open_model(path: Path, options: ModelOptions) -> Network:
    placement: dict[str, Any] = {"threads": options.threads, "device": options.device, "precision": options.precision}
    if is_keras(path, limits := options.limits):
        net = fg.from_keras(path, limits=limits, **placement)
        net.normalizer = fg.load_normalizer(options.normalizer, limits=limits) if options.normalizer else None
    else:
        net = fg.load(
            path, normalizer=options.normalizer, conv1d_layout=options.conv1d_layout, limits=limits, **placement
        )
    if options.max_pixel is not None:
        if net.normalizer is not None:
            raise ConfigurationError(f"{path} has a normalizer already, so leave out --max-pixel.")
        net.normalizer = ImageScaler(max_pixel=options.max_pixel)
    if options.classes is not None:
        names = [name.strip() for name in options.classes.split(",")]
        wanted = max(net.graph.nodes[net.graph.outputs[0]].shape[0], 2)
        if len(set(names)) != len(names) or len(names) != wanted:
            raise ConfigurationError(f"--classes must give {wanted} different names for {path}, but gives {names}.")
        net.metadata["class_names"] = names
    return net


def outputs_by_name(net: Network, batch: fg.Batch, *, normalize: bool = True) -> dict[str, Any]:
    outputs = net.predict(batch.x, mask=batch.mask, normalize=normalize and net.normalizer is not None)
    return outputs if isinstance(outputs, dict) else {net.graph.outputs[0]: outputs}
