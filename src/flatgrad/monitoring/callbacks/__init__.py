"""Ready-made callbacks for `fit`."""

from flatgrad.monitoring.callbacks.checkpoint import Checkpoint
from flatgrad.monitoring.callbacks.early_stopping import EarlyStopping
from flatgrad.monitoring.callbacks.plateau import ReduceOnPlateau
from flatgrad.monitoring.callbacks.progress import Progress
from flatgrad.monitoring.callbacks.tensorboard import TensorBoard
from flatgrad.monitoring.callbacks.update_ratios import UpdateRatios

__all__ = ["Checkpoint", "EarlyStopping", "Progress", "ReduceOnPlateau", "TensorBoard", "UpdateRatios"]
