"""The checks that `predict` makes on its inputs, as nodes of the graph."""

from collections.abc import Mapping

from flatgrad.core.expr import equal, floor, is_finite, where
from flatgrad.formats.export.values import ExportedArray
from flatgrad.formats.onnx.builder import OnnxBuilder
from flatgrad.network.network import Network


def checked_inputs(
    ops: OnnxBuilder, net: Network, arrays: Mapping[str, ExportedArray], masks: Mapping[str, ExportedArray]
) -> dict[str, ExportedArray]:
    """The inputs with 0 where a mask hides what would be refused. All are in the network's axis order."""
    checked, first = {}, next(iter(arrays.values()))
    for name, x in arrays.items():
        is_fine, wanted = is_finite(x), "finite numbers"
        if (limit := net.engine.validator.index_limits.get(name)) is not None:
            is_fine, wanted = (x >= 0) & (x < limit) & equal(x, floor(x)), f"whole numbers from 0 to {limit - 1}"
        if x is not first:
            ops.require_equal(x.shape[0], first.shape[0], "All inputs must have one row per example.")
        checked[name] = x
        if (mask := masks.get(name)) is not None:
            ops.forbid(~((mask >= 0) & (mask <= 1)), f"The mask of {name!r} must lie between 0 and 1.")
            ops.require_equal(mask.shape[0], x.shape[0], f"The mask of {name!r} must have one row per example.")
            is_hidden = (mask if x.ndim == 2 else mask[..., None] if net.channels_last else mask[:, None]) == 0
            is_blanked = is_hidden & ~is_fine if net.graph.reads_padding else is_hidden
            checked[name], is_fine = ops.compute(where(is_blanked, 0, x)), is_fine | is_hidden
        ops.forbid(~is_fine, f"Input {name!r} must hold {wanted}.")
    return checked
