"""Runs PyTorch's training steps and modules as native programs."""

from flatgrad.errors import import_extra

import_extra("torch", "torch")

from flatgrad.torch.compiler import compile  # noqa: E402
from flatgrad.torch.report import explain  # noqa: E402
from flatgrad.torch.step import TrainStep  # noqa: E402

__all__ = ["TrainStep", "compile", "explain"]
