"""Distances, triangular systems and Cholesky's factors, in simpler operators."""

from typing import Any

import torch

from flatgrad.torch.lowering import rewrites


@rewrites("_cdist_forward")
def _distances(a: Any, b: Any, order: float, mode: Any) -> Any:
    return torch.linalg.vector_norm(a[..., None, :] - b[..., None, :, :], order, -1)


@rewrites("_pdist_forward")
def _distances_within(x: Any, order: float = 2) -> Any:
    rows, columns = torch.triu_indices(len(x), len(x), 1)
    return torch.linalg.vector_norm(x[rows] - x[columns], order, -1)


@rewrites("_euclidean_dist")
def _euclidean(a: Any, b: Any) -> Any:
    squares = (a * a).sum(-1)[..., None] + (b * b).sum(-1)[..., None, :] - 2 * (a @ b.mT)
    return torch.where(squares > 0, squares.sqrt(), 0)


@rewrites("linalg_solve_triangular")
def _substitution(a: Any, b: Any, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    if not left:
        return _substitution(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    if upper:
        return _substitution(a.flip(-2, -1), b.flip(-2), upper=False, unitriangular=unitriangular).flip(-2)
    rows = []
    for i in range(a.shape[-1]):
        rows.append(
            b[..., :1, :] / (torch.ones_like(a[..., :1, :1]) if unitriangular else a[..., i : i + 1, i : i + 1])
        )
        b = b[..., 1:, :] - a[..., i + 1 :, i : i + 1] * rows[-1]
    return torch.cat(rows, -2)


@rewrites("linalg_cholesky_ex")
def _cholesky(a: Any, *, upper: bool = False, check_errors: bool = False) -> Any:
    """`info` is the order of the first leading minor that is not positive-definite, or 0."""
    half = (a.mT if upper else a).detach().tril()
    rest, columns, info = (a + a.mT) / 2, [], torch.zeros(a.shape[:-2], dtype=torch.int32)
    rest = (half + half.tril(-1).mT) + (rest - rest.detach())  # one triangle is read, and both get the gradient
    for i in range(a.shape[-1]):
        info = torch.where((info == 0) & ~(rest[..., 0, 0] > 0), i + 1, info)
        column = rest[..., :1] / rest[..., :1, :1].sqrt()
        rest = rest[..., 1:, 1:] - column[..., 1:, :] * column[..., 1:, :].mT
        columns.append(torch.nn.functional.pad(column, (0, 0, i, 0)))
    lower = torch.cat(columns, -1)
    if check_errors:
        torch.ops.aten._linalg_check_errors(info, "linalg.cholesky_ex", is_matrix=a.ndim == 2)
    return lower.mT if upper else lower, info


@rewrites("cholesky_solve")
def _cholesky_solve(b: Any, factor: Any, upper: bool = False) -> Any:
    lower = factor.mT if upper else factor
    return _substitution(lower.mT, _substitution(lower, b, upper=False), upper=True)
