"""The lowering of each ATen operator. Others are decomposed by PyTorch until only these are left."""

from flatgrad.torch.lowering import LOWERINGS, REWRITES
from flatgrad.torch.operators import (  # noqa: F401
    attention,
    autograd,
    checks,
    elementwise,
    factories,
    indexing,
    linalg,
    losses,
    masks,
    pooling,
    products,
    recurrent,
    reductions,
    sampling,
    sorting,
    views,
)

__all__ = ["LOWERINGS", "REWRITES"]
