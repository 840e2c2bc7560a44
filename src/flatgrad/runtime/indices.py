"""Which arrays of indices reach a program as integers.

Indices travel in the network's float type while that is exact for all of them, so that users' arrays need no
conversion and comparisons run at the full vector width. Beyond that they are int64.
"""

import numpy as np
from numpy.typing import DTypeLike

from flatgrad.graph.structure import Graph
from flatgrad.layers.embedding import Embedding


def exact_count(dtype: DTypeLike) -> int:
    """Up to this, a float type holds every whole number."""
    return 2 ** (np.finfo(np.dtype(dtype).name).nmant + 1)


def index_dtype(count: int, dtype: np.dtype) -> np.dtype:
    """The type for indices below `count`, in a network of `dtype`."""
    return np.dtype(np.int64) if count > exact_count(dtype) else dtype


def embedding_sizes(graph: Graph) -> dict[str, list[int]]:
    """For each input that feeds embeddings, their numbers of rows."""
    sizes: dict[str, list[int]] = {}
    for node in graph.nodes.values():
        if isinstance(node.core, Embedding) and node.inputs[0] in graph.inputs:
            sizes.setdefault(node.inputs[0], []).append(node.core.n_in)
    return sizes


def integer_ports(graph: Graph, dtype: np.dtype) -> set[str]:
    counts = {"x/" + name: max(sizes) for name, sizes in embedding_sizes(graph).items()}
    counts |= {"columns/" + name: shape[0] or 0 for name, shape in graph.inputs.items()}
    counts |= {"classes/" + name: graph.nodes[name].shape[0] or 0 for name in graph.heads}
    return {port for port, count in counts.items() if index_dtype(count, dtype) != dtype}
