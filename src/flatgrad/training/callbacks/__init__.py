"""Ready-made callbacks for `fit`."""

from flatgrad.training.callbacks.checkpoint import Checkpoint
from flatgrad.training.callbacks.early_stopping import EarlyStopping
from flatgrad.training.callbacks.progress import Progress
from flatgrad.training.callbacks.tensorboard import TensorBoard
from flatgrad.training.callbacks.update_ratios import UpdateRatios

__all__ = ["Checkpoint", "EarlyStopping", "Progress", "TensorBoard", "UpdateRatios"]
