"""Learns from an endless stream of windows, then forecasts live, one reading at a time, with its own uncertainty.

The series is made up: a load with a daily cycle, which is noisier by day than by night.
Run it with: python examples/streaming_forecaster.py
"""

import itertools

import numpy as np

import flatgrad as fg


class Gaussian(fg.losses.Loss):
    """The negative log-likelihood of a reading, given a mean and a log variance."""

    def label_width(self, n_out):
        return 1

    def per_example(self, ops, output, label):
        mean, log_variance = output[:, :1], output[:, 1:]
        return (log_variance + (label - mean) ** 2 * fg.expr.exp(-log_variance)) / 2


def windows(rng: np.random.Generator, count: int, hours: int) -> tuple[np.ndarray, np.ndarray]:
    """Readings as `(count, 1, hours)`, and the same an hour later."""
    day = np.sin(2 * np.pi * (rng.integers(24, size=(count, 1, 1)) + np.arange(hours + 1)) / 24)
    load = day + rng.normal(0, 0.2 + 0.15 * day)
    return load[..., :-1], load[..., 1:]


def main() -> None:
    rng = np.random.default_rng(0)
    net = fg.MultiLayerNetwork(
        [fg.GRU(16), fg.RnnOutput(2, "identity", Gaussian())], (1, None), updater=fg.Adam(0.02), seed=0
    )
    endless = (windows(rng, 32, 48) for _ in itertools.count())
    callbacks = [fg.ReduceOnPlateau(2), fg.EarlyStopping(5), fg.Progress()]
    net.fit(endless, epochs=20, steps_per_epoch=30, validation_data=windows(rng, 128, 48), callbacks=callbacks)

    readings, actual = (series[0, 0] for series in windows(rng, 1, 2000))
    mean, log_variance = np.array([net.rnn_time_step([[reading]])[0] for reading in readings]).T
    print(f"Mean error {np.mean(abs(mean - actual)):.3f}, against {np.mean(abs(readings - actual)):.3f} for no change")
    print(f"Inside the 90% interval: {np.mean(abs(mean - actual) < 1.645 * np.exp(log_variance / 2)):.1%}")


if __name__ == "__main__":
    main()
