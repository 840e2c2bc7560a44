"""The sizes that `load` checks, which `save` heeds so that its files open under the default limits."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import suppress

from flatgrad.core.limits import DEFAULT_LIMITS
from flatgrad.errors import ShapeError
from flatgrad.formats.dl4j.contents import PADDING
from flatgrad.graph.structure import Graph
from flatgrad.layers.base import Shape


def claims(graph: Graph) -> Iterator[tuple[str, str, int]]:
    """The arguments of `Limits.check` for each size of a network."""
    yield "vertices", "The number of layers and vertices", len(graph.nodes) + len(graph.inputs)
    yield "parameters", "The number of parameters", graph.n_params
    for name, shape in _smallest_shapes(graph).items():
        yield "activation_size", f"The size of one example at {name!r}", math.prod(extent or 1 for extent in shape)


def _smallest_shapes(graph: Graph) -> dict[str, Shape]:
    """All shapes for about the smallest input that fits, so that padding or upsampling of an open size counts too."""
    for size in (2**power for power in range(13)):
        with suppress(ShapeError):
            return graph.shapes_for({name: tuple(n or size for n in shape) for name, shape in graph.inputs.items()})
    return graph.inputs | {name: node.shape for name, node in graph.nodes.items()}


def write_unpacked(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    """Deflated at level 0, because Java cannot read a stored entry that was written to a pipe."""
    archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED, compresslevel=0)


def pad(archive: zipfile.ZipFile) -> None:
    """Vectors of zeros pack as tightly as a zip bomb. Some plain bytes bring the file's ratio within the limit."""
    unpacked = sum(info.file_size for info in archive.infolist())
    excess = unpacked - DEFAULT_LIMITS.compression_ratio * sum(info.compress_size for info in archive.infolist())
    if unpacked > DEFAULT_LIMITS.json_bytes and excess > 0:
        write_unpacked(archive, PADDING, bytes(excess // (DEFAULT_LIMITS.compression_ratio - 1) + 1))
