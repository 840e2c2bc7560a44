"""Training steps from many fields, written as their users write them, for `flatgrad.torch.compile`."""

from benchmarks.torch_steps import control, generative, published, science, sequences, tabular, vision  # noqa: F401
from benchmarks.torch_steps.case import CASES

PUBLISHED = [name for name, make in CASES.items() if make.__module__ == published.__name__]
