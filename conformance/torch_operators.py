"""Judges the compiled operators by PyTorch's own OpInfo samples: values and gradients, in float64.

`python -m conformance.torch_operators [NAME ...]` prints a verdict for each function, and fails if one that
`torch_operators.txt` lists no longer passes. It adds those that newly pass to the list.
"""

import functools
import itertools
import sys
import warnings
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import flatgrad as fg
from flatgrad.torch.runner import Runner
from flatgrad.torch.session import Session

LIST = Path(__file__).with_suffix(".txt")
MOST_SAMPLES = 12
LEFT_OUT = ("empty", "new_empty", "resize", "jiterator", "sparse", "torch.ops", "__")


def listed():
    return LIST.read_text("utf-8").split()


@functools.cache
def functions():
    from torch.testing._internal.common_methods_invocations import op_db

    usable = (op for op in op_db if torch.float64 in op.supported_dtypes("cpu") and not op.name.startswith("_"))
    return {op.full_name: op for op in usable if not op.name.startswith(LEFT_OUT)}


def samples_of(op, most=MOST_SAMPLES):
    """Spread evenly over those that it has, with the last one first."""
    torch.manual_seed(0)
    found = list(itertools.islice(op.sample_inputs("cpu", torch.float64, requires_grad=op.supports_autograd), 400))
    found = [sample for sample in found if all(t.numel() for t in _tensors((sample.input, sample.args)))]
    return found[:: -max(len(found) // most, 1)][:most]


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def compare(op, sample):
    """Raises if a weighted sum of the results, or any gradient, differs. False if the sample cannot judge."""
    given = sample.input, sample.args, sample.kwargs
    own = tree_map_only(torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), given)
    scale = torch.ones((), dtype=torch.float64, requires_grad=True)
    params = [scale, *(t for t in _tensors(own) if t.requires_grad)]

    def loss():
        total = scale * 0
        for y in _tensors(op.op(own[0], *own[1], **own[2])):
            weights = torch.arange(1, y.numel() + 1, dtype=torch.float64).sin().reshape(y.shape)
            total = total + (torch.where(y.isfinite(), y, 0) * weights).sum() * scale
        return total

    before = [t.detach().clone() for t in _tensors(own)]
    try:
        expected = loss()
        gradients = torch.autograd.grad(expected, params, materialize_grads=True)
    except (RuntimeError, TypeError):
        return False
    if not all(t.isfinite().all() for t in (expected, *gradients)):
        return False
    for tensor, values in zip(_tensors(own), before, strict=True):
        tensor.data.copy_(values)

    def with_gradients():
        return (total := loss()).detach(), *torch.autograd.grad(total, params, materialize_grads=True)

    generator = torch.get_rng_state()
    got = Runner(with_gradients, Session(strict=True, threads=1))()  # without Dynamo, which would only add time
    if not torch.equal(generator, torch.get_rng_state()):
        return False
    torch.testing.assert_close(got, [expected.detach(), *gradients], rtol=1e-6, atol=1e-7)
    return True


def verdict(op):
    outcomes = []
    for sample in samples_of(op):
        try:
            outcomes.append("passes" if compare(op, sample) else "unjudged")
        except fg.UnsupportedError as error:
            outcomes.append(("WRONG " if "PyTorch's results" in str(error) else "refused ") + str(error)[:130])
        except Exception as error:
            outcomes.append(f"WRONG {type(error).__name__} {' '.join(str(error).split())[:130]}")
    faults = sorted(outcome for outcome in outcomes if outcome not in ("passes", "unjudged"))
    return f"{faults[0]} ({len(faults)} of {len(outcomes)})" if faults else min(outcomes, default="unjudged")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    verdicts = {}
    for name in sys.argv[1:] or functions():
        verdicts[name] = verdict(functions()[name])
        print(name, verdicts[name], flush=True)
    passing, before = {name for name, result in verdicts.items() if result == "passes"}, set(listed())
    LIST.write_text("".join(f"{name}\n" for name in sorted(before | passing)), "utf-8")
    lost = sorted(before & verdicts.keys() - passing)
    sys.exit(f"These no longer pass: {', '.join(lost)}" if lost else None)
