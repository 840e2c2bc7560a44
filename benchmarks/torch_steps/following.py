"""How closely a compiled step follows eager PyTorch over 20 steps, beside how closely PyTorch follows itself."""

import sys
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.torch_steps import CASES
from flatgrad.torch import compile

STEPS = 20


class Gaps(NamedTuple):
    """The largest gap in a loss over the largest loss, and the final gap in the state over how far it has moved."""

    loss: float
    state: float


@contextmanager
def noise_off():
    """Draws inside a loss become a fixed pattern, and dropout drops nothing."""

    def wave(shape):
        return torch.arange(torch.Size(shape).numel(), dtype=torch.get_default_dtype()).sin().reshape(shape)

    def sized(*size, **_):
        return size[0] if len(size) == 1 and not isinstance(size[0], int) else size

    patches = {
        "torch.randn": lambda *size, **_: wave(sized(*size)),
        "torch.rand": lambda *size, **_: wave(sized(*size)).abs(),
        "torch.randn_like": lambda x: wave(x.shape),
        "torch.rand_like": lambda x: wave(x.shape).abs(),
        "torch.randint": lambda *args, **_: (wave(args[-1]).abs() * args[-2]).long(),
        "torch.distributions.normal._standard_normal": lambda shape, **_: wave(shape),
        "torch.nn.functional.dropout": lambda x, *_, **__: x,
        "torch.nn.functional.dropout2d": lambda x, *_, **__: x,
    }
    with ExitStack() as stack:
        for name, function in patches.items():
            stack.enter_context(mock.patch(name, function))
        yield


def built(name):
    torch.manual_seed(0)
    case = CASES[name]()
    for module in case.module.modules():
        for setting in ("dropout", "dropout_prob", "p"):
            if isinstance(getattr(module, setting, None), float):
                setattr(module, setting, 0.0)
    return case


def _state(case):
    return torch.cat([t.detach().double().ravel() for t in case.module.state_dict().values() if t.is_floating_point()])


def _course(name, batches, *, ours=False):
    case = built(name)
    step = compile(case.plain_step(), strict=True) if ours else case.plain_step()
    with noise_off():
        return torch.tensor([step(*batch).item() for batch in batches]).double(), _state(case)


def _disturbed(name, batches):
    """With the rows permuted or, where the loss depends on their order, with the last bit of each weight changed."""

    def permuted(batch):
        tensors = [leaf for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        order = torch.randperm(len(tensors[0])) if tensors else ()
        return tree_map_only(torch.Tensor, lambda t: t[order] if t.ndim and len(t) == len(order) else t, batch)

    shuffled = list(map(permuted, batches))
    firsts = [_course(name, each[:1])[0] for each in (batches, shuffled)]
    has_rows = any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(batches[0]))
    if has_rows and torch.allclose(*firsts, rtol=2e-6, atol=0):
        return _course(name, shuffled)
    case = built(name)
    for param in case.module.parameters():
        param.data = torch.nextafter(param.data, param.data + torch.randn_like(param))
    with noise_off():
        return torch.tensor([case.plain_step()(*batch).item() for batch in batches]).double(), _state(case)


class Judge:
    """Eager PyTorch's course on some batches."""

    def __init__(self, name, steps=STEPS):
        case = built(name)
        self.name, self.batches, self.start = name, [case.batch() for _ in range(steps)], _state(case)
        self.losses, self.state = _course(name, self.batches)

    def ours(self):
        return self._gaps(*_course(self.name, self.batches, ours=True))

    def own(self):
        return self._gaps(*_disturbed(self.name, self.batches))

    def _gaps(self, losses, state):
        moved, gap = ((self.state - other).nan_to_num().norm() for other in (self.start, state))
        return Gaps(float((losses - self.losses).abs().max() / self.losses.abs().max()), float(gap / moved))


def follows(ours, own):
    """Within ten times PyTorch's own gap, or within float32's rounding."""
    return ours.loss <= max(10 * own.loss, 2e-6) and ours.state <= max(10 * own.state, 2e-5)


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        try:
            ours, own = (judge := Judge(name)).ours(), judge.own()
            print(name, "follows" if follows(ours, own) else "STRAYS", *(f"{x:.1e}" for x in (*ours, *own)), flush=True)
        except Exception as error:
            print(name, "FAILS", repr(error)[:300], flush=True)
