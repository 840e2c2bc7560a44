"""A small residual network that reads the handwritten digits that scikit-learn ships.

The 1,797 images of 8 x 8 pixels are from the UCI data set "Optical Recognition of Handwritten Digits" by E. Alpaydin
and C. Kaynak. Run it with: python examples/residual_images.py
"""

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import flatgrad as fg


def normalized_convolution(name, source, channels, kernel_size=3, stride=1):
    """A convolution, then batch normalization, whose shift makes a bias needless. The result is called `name`."""
    return {
        f"{name}-conv": (fg.Conv2D(channels, kernel_size, stride, padding="same", has_bias=False), source),
        name: (fg.BatchNormalization(), f"{name}-conv"),
    }


def residual_block(name, source, channels, stride=1):
    """relu(two convolutions + the input). With a stride, a 1 x 1 convolution brings the input to the new shape."""
    shortcut = source if stride == 1 else f"{name}-shortcut"
    return {
        **normalized_convolution(f"{name}-a", source, channels, stride=stride),
        f"{name}-relu": (fg.ActivationLayer("relu"), f"{name}-a"),
        **normalized_convolution(f"{name}-b", f"{name}-relu", channels),
        **({} if stride == 1 else normalized_convolution(shortcut, source, channels, 1, stride)),
        f"{name}-sum": (fg.Add(), f"{name}-b", shortcut),
        name: (fg.ActivationLayer("relu"), f"{name}-sum"),
    }


def build_network():
    return fg.ComputationGraph(
        inputs={"image": (1, 8, 8)},
        vertices={
            "stem": (fg.Conv2D(16, 3, padding="same", activation="relu"), "image"),
            **residual_block("block1", "stem", 16),
            **residual_block("block2", "block1", 32, stride=2),
            "pool": (fg.GlobalPool("avg"), "block2"),
            "digit": (fg.Output(10), "pool"),
        },
        outputs=["digit"],
        updater=fg.Adam(3e-3),
        weight_init="relu",
        seed=0,
    )


def main():
    digits = load_digits()
    images = digits.images[:, None] / 16
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, stratify=digits.target, random_state=0)

    net = build_network()
    print(net.summary())
    net.fit(train_x, train_y, epochs=8)
    net.set_learning_rate(3e-4)
    net.fit(train_x, train_y, epochs=2)

    accuracy = (net.predict(test_x).argmax(axis=1) == test_y).mean()
    print(f"Accuracy on {len(test_y)} held-out images: {accuracy:.1%}")


if __name__ == "__main__":
    main()
