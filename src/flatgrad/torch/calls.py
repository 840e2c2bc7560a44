"""The arguments of one step: those that feed a program, and those that choose it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from flatgrad.errors import DataError, UnsupportedError

_Tensor = torch.Tensor
_PLAIN = {_Tensor}


class Call:
    """Tensors, arrays and numbers feed the program. Everything else is part of the `key`.

    Args:
        fixes_numbers: Whether numbers are part of the key too.
    """

    __slots__ = ("_leaves", "_places", "_structure", "fed", "key")

    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], *, fixes_numbers: bool = False) -> None:
        self.key: Hashable
        if not kwargs and set(map(type, args)) <= _PLAIN:
            self.fed = self._leaves = list(args)
            self._structure, self._places = None, range(len(args))
            self.key = tuple([(x.shape, x.dtype, x.requires_grad) for x in args])
            return
        plain = tuple(dict(arg) if isinstance(arg, Mapping) and not isinstance(arg, dict) else arg for arg in args)
        leaves, self._structure = tree_flatten((plain, dict(kwargs)))
        self._leaves = [torch.tensor(leaf) if isinstance(leaf, np.ndarray) else leaf for leaf in leaves]
        kinds = _Tensor if fixes_numbers else (_Tensor, int, float, np.number)
        self._places = [i for i, x in enumerate(self._leaves) if isinstance(x, kinds) and not isinstance(x, bool)]  # type: ignore[assignment]
        self.fed = [self._leaves[place] for place in self._places]
        self.key = (self._structure, *(_describe(x, i in self._places) for i, x in enumerate(self._leaves)))

    @property
    def has_numbers(self) -> bool:
        return not all(isinstance(x, _Tensor) for x in self.fed)

    def arrays(self) -> list[np.ndarray]:
        try:
            return [
                np.asarray(x.detach().numpy() if isinstance(x, _Tensor) else x, _fed_type(x), "C") for x in self.fed
            ]
        except TypeError as error:
            raise DataError(f"TrainStep takes dense tensors on the CPU, but one is not: {error}") from None

    def stand_ins(self) -> list[torch.Tensor]:
        """Copies that the loss may write to, with tensors for the numbers."""
        return [
            x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)
            if isinstance(x, _Tensor)
            else torch.from_numpy(np.array(x, _fed_type(x)))
            for x in self.fed
        ]

    def apply(self, loss: Callable[..., Any], fed: Sequence[Any]) -> Any:
        leaves = list(self._leaves)
        for place, value in zip(self._places, fed, strict=True):
            leaves[place] = value
        args, kwargs = (leaves, {}) if self._structure is None else tree_unflatten(leaves, self._structure)
        return loss(*args, **kwargs)


def _fed_type(fed: Any) -> str | None:
    return None if isinstance(fed, _Tensor) else "int64" if isinstance(fed, int | np.integer) else "float64"


def _describe(leaf: Any, is_fed: bool) -> Any:
    if isinstance(leaf, _Tensor):
        return leaf.shape, leaf.dtype, leaf.requires_grad
    if not isinstance(leaf, str | bool | int | float | np.generic | None) and not callable(leaf):
        raise UnsupportedError(
            f"TrainStep takes tensors, numbers and text, also in lists and dicts, but got a {type(leaf).__name__}. "
            "Pass the tensors that it holds."
        )
    return type(leaf) if is_fed else (type(leaf), leaf)
