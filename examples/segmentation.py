"""A small U-Net finds discs in noisy images, trained on the Dice loss. Run it with: python examples/segmentation.py"""

import numpy as np

import flatgrad as fg


class Dice(fg.losses.Loss):
    """One less the overlap of the predicted and the true region. The wide background does not count."""

    def per_example(self, ops, output, label):
        axes = range(1, output.ndim)
        return 1 - (2 * ops.sum(output * label, axes) + 1) / (ops.sum(output + label, axes) + 1)


def discs(count, rng, size=24):
    """Images and their masks, both `(count, 1, size, size)`."""
    rows, columns = np.indices((size, size))
    top, left = rng.uniform(4, size - 4, (2, count, 1, 1, 1))
    masks = np.hypot(rows - top, columns - left) < rng.uniform(3, 6, (count, 1, 1, 1))
    return masks + rng.normal(0, 0.5, masks.shape), masks.astype(np.float32)


def main():
    rng = np.random.default_rng(0)
    (images, masks), (test_images, test_masks) = discs(128, rng), discs(64, rng)
    vertices = {
        "fine": (fg.Conv2D(8, 3, padding="same", activation="relu"), "image"),
        "coarse": (fg.Conv2D(16, 3, stride=2, padding="same", activation="relu"), "fine"),
        "up": (fg.Upsampling2D(2), "coarse"),
        "logits": (fg.Conv2D(1, 3, padding="same"), "up", "fine"),
        "mask": (fg.CnnLoss("sigmoid", Dice()), "logits"),
    }
    net = fg.ComputationGraph({"image": (1, 24, 24)}, vertices, ["mask"], updater=fg.Adam(5e-3), seed=0)
    # Each mask is flipped, turned and scaled with its image.
    net.fit(fg.Augmented(images, masks, batch_size=16, padding=2, rotate=30, scale=0.2), epochs=15)

    found = net.predict(test_images) > 0.5
    overlap = 2 * (found * test_masks).sum() / (found.sum() + test_masks.sum())
    print(f"Dice coefficient on {len(test_images)} held-out images: {overlap:.3f}")


if __name__ == "__main__":
    main()
