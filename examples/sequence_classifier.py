"""Classifies sequences of unequal length with a bidirectional LSTM.

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak). Each digit becomes the list of its
dark pixels in reading order, so a 1 is a shorter sequence than an 8.
Run it with: python examples/sequence_classifier.py
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import flatgrad as fg


def dark_pixels(image: np.ndarray) -> np.ndarray:
    """The row, column and darkness of each dark pixel, scaled to about -1 to 1, as `(3, steps)`."""
    rows, columns = np.nonzero(image > 4)
    return np.stack([(rows - 3.5) / 2, (columns - 3.5) / 1.5, (image[rows, columns] - 12) / 8])


def padded(sequences: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The sequences as one `(N, features, T)` array, and the `(N, T)` mask of their real steps."""
    lengths = np.array([sequence.shape[1] for sequence in sequences])
    x = np.stack([np.pad(sequence, [(0, 0), (0, lengths.max() - sequence.shape[1])]) for sequence in sequences])
    return x, np.arange(lengths.max()) < lengths[:, None]


def main() -> None:
    digits = load_digits()
    x, mask = padded([dark_pixels(image) for image in digits.images])
    train, test = train_test_split(np.arange(len(x)), random_state=0, stratify=digits.target)

    net = fg.MultiLayerNetwork(
        [fg.Bidirectional(fg.LSTM(32)), fg.GlobalPool("max"), fg.Output(10)],
        input_shape=(3, None),
        updater=fg.Adam(fg.ExponentialSchedule(0.02, 0.85, by="epoch")),  # at a constant rate, it never settles
        seed=0,
    )
    print(net.summary())
    net.fit(x[train], digits.target[train], mask=mask[train], epochs=20)

    predicted = net.predict(x[test], mask=mask[test]).argmax(axis=1)
    accuracy = np.mean(predicted == digits.target[test])
    print(f"Accuracy on {len(test)} held-out digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
