"""One trunk with two heads: which digit an image shows, and how much ink its hidden bottom rows have.

The data is scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak).
Run it with: python examples/two_heads.py
"""

import numpy as np
from sklearn.datasets import load_digits

import flatgrad as fg


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    top, ink = pixels[:, :48] / 16, pixels[:, 48:].sum(axis=1) / 16

    net = fg.ComputationGraph(
        inputs={"top": (48,)},
        vertices={
            "trunk": (fg.Dense(128, "relu"), "top"),
            "digit": (fg.Output(10, dropout=0.1, label_smoothing=0.05), "trunk"),
            "ink": (fg.Output(1, loss="huber", loss_weight=0.3), "trunk"),
        },
        outputs=["digit", "ink"],
        updater=fg.Adam(0.01),
        seed=0,
    )
    stopper = fg.EarlyStopping(8, monitor="validation_digit_accuracy")
    history = net.fit(
        top,
        {"digit": digits, "ink": ink},
        epochs=100,
        validation_split=0.2,
        class_weight={"digit": {8: 2.0}},  # an 8 is the easiest to miss
        metrics={"digit": ["accuracy"], "ink": ["mae"]},
        callbacks=[fg.ReduceOnPlateau(3), stopper],
    )

    best = {name: series[stopper.best_epoch - 1] for name, series in history.metrics.items()}
    print(f"Epoch {stopper.best_epoch} has the losses {best['digit_loss']:.3f} and {best['ink_loss']:.3f}")
    print(
        f"Error of the ink {best['validation_ink_mae']:.2f}, against {np.mean(abs(ink - ink.mean())):.2f} for its mean"
    )
    print(f"Accuracy on held-out digits: {best['validation_digit_accuracy']:.1%}")


if __name__ == "__main__":
    main()
