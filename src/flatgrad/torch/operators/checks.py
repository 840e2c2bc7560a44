"""Assertions, which the program repeats in every step."""

from typing import Any

from flatgrad.core.expr import Expr, as_expr
from flatgrad.torch.lowering import Lowering, lowers


@lowers("_assert_async _assert_scalar", "formulas")
def _assert(cx: Lowering, test: Any, message: str = "an assertion fails.") -> list[Expr]:
    cx.forbid(as_expr(test) == 0, message)
    return []


@lowers("_linalg_check_errors", "formulas")
def _check_factorization(cx: Lowering, info: Expr, function: str, **options: Any) -> list[Expr]:
    cx.forbid(info != 0, f"the matrix of {function} is not positive-definite.")
    return []
