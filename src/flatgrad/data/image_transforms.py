"""Changes of place and colour, each image with its own. Images are `(N, H, W, C)` here."""

from typing import NamedTuple

import numpy as np

from flatgrad.data.images import LUMA


class Placement(NamedTuple):
    """Which part of each image is shown, and how. Pairs are in the order of the axes: down, then across.

    Attributes:
        size: That of the results.
        corners: Where each crop starts, which may be outside its image.
        flips: Whether it is mirrored.
        warps: The angle in radians and the magnification of each, about the centre of the crop.
    """

    size: np.ndarray
    corners: np.ndarray
    flips: np.ndarray
    warps: tuple[np.ndarray, np.ndarray] | None = None

    def apply(self, images: np.ndarray, *, mirror: bool, interpolate: bool) -> np.ndarray:
        """Beyond its edges, an image is its `mirror`, or else 0. Without `interpolate`, values only move."""
        if self.warps is None:
            return self._cropped(images, mirror)
        from scipy import ndimage

        results = np.empty((len(images), *self.size, images.shape[-1]), np.result_type(images, np.float32))
        middle, edges = (self.size - 1) / 2, "reflect" if mirror else "grid-constant"
        for index, (angle, scale) in enumerate(zip(*self.warps, strict=True)):
            cos, sin = np.cos(angle), np.sin(angle)
            matrix = np.array([[cos, sin], [-sin, cos]]) * np.where(self.flips[index], -1, 1) / scale
            offset = self.corners[index] + middle - matrix @ middle
            for channel in range(images.shape[-1]):
                plane, result = images[index, ..., channel].astype(results.dtype), results[index, ..., channel]
                ndimage.affine_transform(plane, matrix, offset, output=result, order=int(interpolate), mode=edges)
        return results if interpolate else results.astype(images.dtype)

    def _cropped(self, images: np.ndarray, mirror: bool) -> np.ndarray:
        margin = max(-self.corners.min(), (self.corners + self.size - images.shape[1:3]).max(), 0)
        padded = np.pad(images, [(0, 0), *[(margin, margin)] * 2, (0, 0)], "symmetric" if mirror else "constant")
        (height, width), steps = self.size, np.where(self.flips, -1, 1)
        parts = zip(padded, (self.corners + margin).tolist(), steps.tolist(), strict=True)
        return np.stack([x[i : i + height, j : j + width][::down, ::across] for x, (i, j), (down, across) in parts])


def recoloured(
    images: np.ndarray, brightness: np.ndarray, contrast: np.ndarray, saturation: np.ndarray, hue: np.ndarray
) -> np.ndarray:
    """The three factors are torchvision's, but only bytes are clipped, and once. Hue turns colours about the grey axis.

    A fourth channel is opacity, and stays. Images with other numbers of channels have no saturation or hue.
    """
    results = images.astype(np.result_type(images, np.float32), order="C")
    is_colour = images.shape[-1] in (3, 4)
    for index, result in enumerate(results):
        values = result[..., :3] if is_colour else result
        mean = values.mean((0, 1)) @ LUMA if is_colour else values.mean()
        values[...] = brightness[index] * (contrast[index] * values + (1 - contrast[index]) * mean)
        if is_colour:
            matrix = _hue_rotation(hue[index]) @ (saturation[index] * np.eye(3) + (1 - saturation[index]) * LUMA)
            values[...] = np.einsum("hwc,dc->hwd", values, matrix.astype(values.dtype))
    return results.clip(0, 255) if images.dtype == np.uint8 else results


def _hue_rotation(turns: float) -> np.ndarray:
    """Rodrigues' formula. A third of a turn takes red to green."""
    cos, sin = np.cos(2 * np.pi * turns), np.sin(2 * np.pi * turns)
    return cos * np.eye(3) + (1 - cos) / 3 + sin / np.sqrt(3) * np.array([[0, -1, 1], [1, 0, -1], [-1, 1, 0]])
