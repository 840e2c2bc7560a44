"""The handwritten digits that come with scikit-learn (E. Alpaydin and C. Kaynak, UCI Machine Learning Repository)."""

import importlib.util
from pathlib import Path

import numpy as np

from flatgrad.data.batching import Batch
from flatgrad.errors import MissingExtraError


def load_digits() -> Batch:
    """1,797 images of 8 x 8 pixels, as rows. The file is read in place: importing scikit-learn outlasts training."""
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise MissingExtraError("The digits come with scikit-learn, which is not installed: pip install scikit-learn")
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", np.uint8, delimiter=",")
    return Batch(table[:, :-1], table[:, -1])
