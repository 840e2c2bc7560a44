"""Export to ONNX."""

from flatgrad.errors import import_extra
from flatgrad.formats.streams import Destination, writing
from flatgrad.network.network import Network

__all__ = ["to_onnx"]


def to_onnx(
    net: Network, path: Destination, normalize: bool | None = None, *, masks: bool = False, raw_columns: bool = False
) -> None:
    """Write what `net.predict` computes as an ONNX model in float32, with open batch and time axes.

    A run fails on values that `predict` refuses. Each entry of `net.metadata`, such as "class_names", becomes a
    metadata property in JSON.

    Args:
        path: A file name, or a file that is open for writing bytes.
        normalize: Build `net.normalizer` into the graph, as `predict` applies it. By default, as training did.
        masks: Give each sequence input a `(batch, time)` input for its mask: "mask", or "<input>_mask" among several.
        raw_columns: For a table's model, take its numbers, categories and dates as vectors by column name.
    """
    import_extra("onnx", "onnx")
    from flatgrad.formats.onnx.model import build_model, serialized

    model = build_model(net, normalize=normalize, masks=masks)
    if raw_columns:
        from flatgrad.formats.onnx.columns import take_raw_columns

        model = take_raw_columns(model, net.metadata)
    content = serialized(model)
    with writing(path) as file:
        file.write(content)
