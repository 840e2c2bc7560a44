"""The PyTorch backend."""

from flatgrad.backends.torch.backend import TorchBackend

__all__ = ["TorchBackend"]
