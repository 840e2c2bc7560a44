"""Seeded random Keras models, what Keras computes with them, and whether flatgrad computes the same.

`python -m conformance.keras_models FOLDER COUNT` writes each model and its results into a folder, and judges them.
Writing needs no flatgrad, so that any Keras can do it.
"""

import argparse
import importlib
import logging
import os
import random
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

os.environ.setdefault("KERAS_BACKEND", "torch")

ACTIVATIONS = ["linear", "relu", "tanh", "sigmoid", "elu", "selu", "gelu", "swish", "softplus", "softsign"]
ACTIVATIONS += ["hard_sigmoid", "softmax"]
ROWS, STEPS = 6, 5


class Builder:
    def __init__(self, keras, seed):
        self.keras, self.L, self.rng, self.has_noise = keras, keras.layers, random.Random(seed), False
        self.pick, self.is_3 = lambda *choices: self.rng.choice(choices), hasattr(keras, "ops")
        self.format = self.pick("channels_last", "channels_last", "channels_first" if self.is_3 else "channels_last")
        self.data, self.lacking = np.random.default_rng(seed), []
        self.losses, self.labels, self.loss_weights = [], [], None
        self.obeys_training = not self.is_3 or int(keras.__version__.split(".")[1]) >= 16

    def seldom(self, options, one_in=4):
        return options if self.rng.randrange(one_in) == 0 else {}

    def unsupported(self, options, one_in):
        """Options with which flatgrad must refuse to train, and name them."""
        self.lacking += (chosen := self.seldom(options, one_in))
        return chosen

    def penalties(self, *weights):
        """Seldom, a regularizer or constraint for one of the weights, or a frozen layer."""
        R, C, weight = self.keras.regularizers, self.keras.constraints, self.pick(*weights)
        return self.pick(
            *[{}] * 5,
            {f"{weight}_regularizer": self.pick(R.L2(0.05), R.L1L2(0.01, 0.02))},
            {f"{weight}_constraint": self.pick(C.MaxNorm(0.7), C.NonNeg(), C.MinMaxNorm(0.3, 0.8, axis=-1))},
            {"activity_regularizer": R.L2(0.01)},
            {"trainable": False},
        )

    def maybe(self):
        return self.pick(False, True)

    def act(self):
        return {"activation": self.pick(*ACTIVATIONS)}

    def model(self):
        shape = self.pick((5,), (6, 3), (6, 3), (7, 8, 3), (7, 8, 3), (4, 5, 4, 2), "words")
        x = given = self.keras.Input((6,) if shape == "words" else shape)
        values = self.data.normal(size=(ROWS, *x.shape[1:])).astype("f")
        if shape == "words":
            x, values = self.L.Embedding(5, 4, mask_zero=self.maybe())(x), np.floor(np.abs(values) * 2).clip(0, 4)
        elif shape == (6, 3) and self.maybe():
            x, values = self.L.Masking()(x), values * (values[..., :1] > -0.5)
        for _ in range(self.pick(2, 3, 4, 5)):
            x = self.step(x)
        ends = [self.head(x) for _ in range(self.pick(1, 1, 1, 2))]
        if ends[1:]:
            self.loss_weights = self.pick(None, [0.5, 2.0], [1.0, 0.0])
        return self.keras.Model(given, ends if ends[1:] else ends[0]), values

    def head(self, x):
        """An output, whose loss and labels are noted."""
        losses, pick = self.keras.losses, self.pick
        if len(x.shape) > 2 and (self.format == "channels_first" or self.maybe()):
            x = self.L.Flatten()(x)
        classes = self.data.integers(3, size=(ROWS, *x.shape[1:-1]))
        hot, numbers = np.eye(3, dtype="f")[classes], self.data.normal(size=(*classes.shape, 3)).astype("f")
        how = self.seldom({"reduction": "sum"}, 4 if len(x.shape) == 2 else 10**9)
        smooth, ignored = self.seldom({"label_smoothing": 0.1}), self.seldom({"ignore_class": pick(0, -1)}, 2)
        sparse = np.where(classes == 0, ignored.get("ignore_class", 0), classes)
        activation, loss, labels = pick(
            (None, pick("mse", "mae", "log_cosh", losses.Huber(0.5, **how), losses.MeanSquaredError(**how)), numbers),
            ("tanh", pick("mse", "cosine_similarity", "mean_squared_logarithmic_error"), numbers),
            (None, pick("hinge", "squared_hinge", losses.CategoricalHinge(**how)), hot),
            (pick("softmax", "sigmoid"), losses.CategoricalCrossentropy(**smooth, **how), hot),
            (pick("softmax", "sigmoid"), losses.SparseCategoricalCrossentropy(**ignored, **how), sparse),
            (None, losses.SparseCategoricalCrossentropy(from_logits=True, **ignored), sparse),
            ("softmax", pick("kl_divergence", losses.CategoricalFocalCrossentropy(**smooth)), hot),
            ("sigmoid", losses.BinaryCrossentropy(**smooth, **how), hot),
            (None, pick(losses.BinaryCrossentropy, losses.BinaryFocalCrossentropy)(from_logits=True), hot),
            ("softplus", "poisson", np.abs(numbers)),
        )
        self.losses.append(loss)
        self.labels.append(labels)
        options = self.unsupported({"lora_rank": 1}, 60) if self.is_3 else {}
        return self.L.Dense(3, activation, **options)(x)

    def optimizer(self):
        """Epsilon is large, as a rule would otherwise blow up the rounding in a gradient that is truly 0."""
        kinds, plans, pick = self.keras.optimizers, self.keras.optimizers.schedules, self.pick
        rate = pick(
            *[0.01] * 6,
            plans.ExponentialDecay(0.02, 3, 0.5, staircase=self.maybe()),
            plans.InverseTimeDecay(0.02, 2, 0.5, staircase=self.maybe()),
            plans.PolynomialDecay(0.02, 4, 0.005, power=2.0, cycle=self.maybe()),
            plans.PiecewiseConstantDecay([1, 4], [0.02, 0.01, 0.005]),
            plans.CosineDecay(0.005, 4, 0.1, warmup_target=0.02, warmup_steps=2),
            plans.CosineDecayRestarts(0.02, 2, t_mul=pick(1.0, 2.5), m_mul=0.8, alpha=0.1),
        )
        options = self.seldom({pick("clipnorm", "clipvalue", "global_clipnorm"): 0.2}, 3)
        options |= self.seldom({"weight_decay": 0.5}) | self.unsupported({"use_ema": True}, 60)
        adaptive = options | {"epsilon": 0.01}
        return pick(
            lambda: kinds.SGD(rate, pick(0.0, 0.8), self.maybe(), **options),
            lambda: pick(kinds.Adam, kinds.AdamW)(rate, amsgrad=self.maybe(), **adaptive),
            lambda: kinds.RMSprop(rate, momentum=pick(0.0, 0.5), centered=self.maybe(), **adaptive),
            lambda: pick(kinds.Nadam, kinds.Adamax, kinds.Adagrad, kinds.Adadelta)(rate, **adaptive),
            lambda: pick(kinds.Nadam, kinds.Adam)(rate, beta_1=0.8, beta_2=0.9, **adaptive),
        )()

    def step(self, x):
        own = {2: self.flat, 3: self.sequence}.get(len(x.shape), self.spatial)
        return self.pick(own, own, own, self.anywhere, self.anywhere, self.branches, self.arithmetic, self.base)(x)

    def anywhere(self, x):
        L, pick = self.L, self.pick
        axis, softmax = (-1, L.ELU) if self.is_masked(x) else (pick(-1, 1), L.Softmax)
        kind = pick(
            lambda: L.Dense(pick(2, 4), use_bias=self.maybe(), **self.act(), **self.penalties("kernel", "bias")),
            lambda: L.Activation(**self.act()),
            lambda: L.BatchNormalization(axis, 0.9, scale=self.maybe(), **self.penalties("beta")),
            lambda: L.LayerNormalization(axis=pick(-1, list(range(1, len(x.shape)))), center=self.maybe()),
            lambda: pick(L.LeakyReLU, L.ELU, L.PReLU, softmax, L.UnitNormalization)(),
            lambda: L.ReLU(max_value=1.0, negative_slope=0.25, threshold=0.125),
            lambda: L.Rescaling(0.5, 0.25),
            lambda: L.Normalization(mean=np.arange(x.shape[-1]) / 4, variance=np.arange(x.shape[-1]) + 1.0),
            lambda: pick(L.Dropout, L.GaussianNoise, L.GaussianDropout)(0.2),
            lambda: self.keras.Sequential([L.Dense(3, **self.act()), L.Dense(2, trainable=self.maybe())]),
        )
        layer = kind()
        if "Dropout" in type(layer).__name__ or "Noise" in type(layer).__name__:
            return self.without_noise(layer, x)
        if isinstance(layer, L.BatchNormalization) and axis == 1:  # a nested model may have passed a mask on unseen
            self.lacking.append("mask with this axis")
        return layer(x, **self.seldom({"training": False}) if isinstance(layer, L.BatchNormalization) else {})

    def without_noise(self, layer, *inputs, **options):
        """Two libraries draw other noise, so it is switched off for the call."""
        self.has_noise |= not self.obeys_training
        return layer(*inputs, training=False, **options)

    def base(self, x):
        """A nested model: frozen, partly frozen or not, and maybe called as at inference."""
        L = self.L
        parts = [L.Dense(4, "tanh"), L.BatchNormalization(momentum=0.8), L.Dense(3, **self.act())]
        base = self.keras.Sequential([self.keras.Input(x.shape[1:]), *parts])
        if self.maybe():
            base.trainable = False
            self.pick(*parts).trainable = self.maybe()
        return base(x, **self.seldom({"training": False}, 2))

    @staticmethod
    def is_masked(x):
        return getattr(x, "_keras_mask", None) is not None

    def branches(self, x):
        L, first = self.L, self.L.Dense(x.shape[-1], **self.act())
        parts = [first(x), self.pick(first(first(x)), L.Dense(x.shape[-1])(x), x)]
        joins = [L.Add(), L.Subtract(), L.Multiply(), L.Average(), L.Maximum(), L.Minimum(), L.Concatenate()]
        return self.pick(*joins, *[L.Dot(-1, normalize=self.maybe())] * (len(x.shape) <= 3))(parts)

    def arithmetic(self, x):
        ops = self.keras.ops if self.is_3 else importlib.import_module("tensorflow")
        mean, join = (ops.mean, ops.concatenate) if self.is_3 else (ops.reduce_mean, ops.concat)
        x = self.L.Reshape(x.shape[1:])(x)  # releases differ in which operations pass a mask on
        return self.pick(
            lambda: 2 - x * 0.5,
            lambda: x / (1 + x**2),
            lambda: x - mean(x, axis=1, keepdims=True) * 0.5,
            lambda: join([ops.tanh(x), -x], axis=-1),
            lambda: x[:, ::2],
            lambda: x[..., -1] if len(x.shape) > 2 else ops.expand_dims(x, -1),
            lambda: ops.maximum(x, 0.1875) + np.arange(x.shape[-1], dtype="f"),
        )()

    def flat(self, x):
        L = self.L
        return self.pick(L.Dense(6, **self.act()), L.RepeatVector(4), L.Reshape((1, -1)))(x)

    def sequence(self, x):
        L, pick, maybe = self.L, self.pick, self.maybe

        def cell(**options):
            kind = pick(L.SimpleRNN, L.LSTM, L.GRU, lambda *a, **k: L.GRU(*a, reset_after=False, **k))
            options |= {"use_bias": pick(True, True, False), **self.penalties("kernel", "recurrent")}
            return kind(3, **{"return_sequences": pick(True, True, False), "go_backwards": maybe()} | options)

        def resumed():
            return L.LSTM(2, return_sequences=True)(x, initial_state=L.LSTM(2, return_state=True)(x)[1:])

        def steps():
            """A mask that is computed from the input, and hides the second step."""
            if not self.is_3:
                return None
            marks = self.keras.ops.sum(L.Reshape(x.shape[1:])(x), axis=-1) * 0 + np.arange(x.shape[1], dtype="f")
            return self.keras.ops.not_equal(marks, 1)

        return pick(
            lambda: cell()(x),
            lambda: cell()(x),
            lambda: pick(cell(), L.Bidirectional(L.GRU(2)), L.GlobalAveragePooling1D())(x, mask=steps()),
            lambda: L.MultiHeadAttention(2, 2)(x, x, value_mask=steps()),
            lambda: self.without_noise(cell(dropout=0.2, recurrent_dropout=0.3), x),
            lambda: self.without_noise(L.MultiHeadAttention(2, 2, dropout=0.1), x, x, use_causal_mask=maybe()),
            resumed,
            lambda: L.Bidirectional(cell(go_backwards=False), pick("concat", "sum", "mul", "ave"))(x),
            lambda: L.TimeDistributed(pick(L.Dense(2), L.LayerNormalization()))(x),
            lambda: L.MultiHeadAttention(2, 3, value_dim=pick(None, 2))(x, x, use_causal_mask=maybe()),
            lambda: pick(L.Attention, L.AdditiveAttention)(use_scale=maybe())([x, x], use_causal_mask=maybe()),
            lambda: L.GlobalAveragePooling1D()(x),
            lambda: self.spatial(x),
            lambda: self.spatial(x),
        )()

    def spatial(self, x):
        L, pick, rank, both = self.L, self.pick, len(x.shape) - 2, {"data_format": self.format}
        room = min(x.shape[2:] if self.format == "channels_first" else x.shape[1:-1])

        def layer(stem, *args, **options):
            return getattr(L, stem.format(rank))(*args, **options)

        size, padding = pick(1, 2, 3), pick("same", "valid" if room >= 5 else "same")
        window = {"padding": padding, **both, **pick({}, {"strides": 2}, {"strides": 3}, {"dilation_rate": 2})}
        pooling = {"padding": padding, "strides": pick(None, 1, 2), **both}
        spreading = {"strides": pick(1, 2), "padding": pick("same", "valid"), **both}
        return pick(
            lambda: layer("Conv{}D", 4, size, **window, **self.act(), **self.penalties("kernel", "bias")),
            lambda: layer("Conv{}D", 2, size, **window, use_bias=False),
            lambda: layer("Conv{}DTranspose", 2, size, **spreading),
            lambda: layer("SeparableConv{}D" if rank < 3 else "Conv{}D", 2, size, **window, **self.penalties("bias")),
            lambda: layer("DepthwiseConv{}D", size, depth_multiplier=2, **window) if rank < 3 else L.Identity(),
            lambda: layer(pick("MaxPooling{}D", "AveragePooling{}D"), pick(2, 3), **pooling),
            lambda: layer(pick("GlobalMaxPooling{}D", "GlobalAveragePooling{}D"), keepdims=self.maybe(), **both),
            lambda: layer(pick("ZeroPadding{}D", "UpSampling{}D"), 2),
            lambda: L.UpSampling2D(interpolation="bilinear", **both) if rank == 2 else L.GroupNormalization(1),
            lambda: L.Resizing(5, 6, pick("bilinear", "nearest"), self.maybe(), **both) if rank == 2 else L.Identity(),
            lambda: layer("Cropping{}D", int(min(x.shape[1:]) > 2)),
            lambda: L.Permute(self.rng.sample(range(1, rank + 2), rank + 1)),
            lambda: L.Reshape((-1, x.shape[1])),
        )()(x)


def write(keras, seed, folder):
    """The model's file after 0 or 2 steps, with its data, and its outputs before and after five more."""
    keras.utils.set_random_seed(seed)
    builder, rng = Builder(keras, seed), np.random.default_rng(seed)
    model, x = builder.model()
    for weight in model.trainable_weights:
        weight.assign(weight + rng.normal(0, 0.1, weight.shape).astype("f"))
    model.compile(builder.optimizer(), builder.losses, loss_weights=builder.loss_weights)
    labels = builder.labels if builder.labels[1:] else builder.labels[0]

    def step():
        model.reset_metrics()
        return np.ravel(model.train_on_batch(x, labels))[0]

    def outputs():
        y = model.predict_on_batch(x)
        return np.concatenate([np.ravel(part) for part in (y if builder.labels[1:] else [y])])

    for _ in range(builder.pick(0, 2)):
        step()
    is_old = (seed % 4 == 0 and "lora_rank" not in builder.lacking) or not builder.is_3
    model.save(path := Path(folder, f"{seed}{'.h5' if is_old else '.keras'}"))
    results = {"x": x, "before": outputs(), "lacking": np.array(builder.lacking, str)}
    results |= {f"y{number}": y for number, y in enumerate(builder.labels)}
    if not builder.has_noise:
        results |= {"scores": [step() for _ in range(STEPS)], "after": outputs()}
    np.savez(path.with_suffix(".npz"), **results)
    return path


def judge(path):
    """Whether flatgrad "follows" Keras on a written model, only "predicts" as it has noise, or "refuses" by name."""
    import flatgrad as fg

    net, record = fg.from_keras(path), np.load(Path(path).with_suffix(".npz"))
    x, y = record["x"], {name: record[f"y{number}"] for number, name in enumerate(net.graph.outputs)}

    def outputs():
        got = net.predict(x)
        return np.concatenate([np.ravel(part) for part in (got.values() if isinstance(got, dict) else [got])])

    size = max(np.abs(record["before"]).max(), 1)
    np.testing.assert_allclose(outputs(), record["before"], rtol=0, atol=1e-5 * size)
    try:
        scores = [net.train_batch(x, y) for _ in range(STEPS)]
    except fg.UnsupportedError as error:
        if not any(name in str(error) for name in record["lacking"]):
            raise
        return "refuses"
    if "after" not in record:
        return "predicts"
    np.testing.assert_allclose(scores, record["scores"], rtol=1e-3, atol=1e-5)
    moved = np.abs(record["after"] - record["before"]).max()
    np.testing.assert_allclose(outputs(), record["after"], rtol=0, atol=1e-5 * size + 1e-3 * moved)
    return "follows"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("count", type=int)
    parser.add_argument("module", nargs="?", default="keras", choices=["keras", "tf_keras"])
    parser.add_argument("--first", type=int, default=0, help="the seed to start at")
    parser.add_argument("--only", choices=["write", "judge"], help="for a Keras in another environment")
    options, outcomes = parser.parse_args(), Counter()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    options.folder.mkdir(parents=True, exist_ok=True)
    for seed in range(options.first, options.first + options.count):
        outcome = "Keras fails"
        try:
            if options.only != "judge":
                write(importlib.import_module(options.module), seed, options.folder)
            if (options.folder / f"{seed}.npz").exists():
                outcome, (path,) = "differs", options.folder.glob(f"{seed}.[hk]*")
                outcome = "written" if options.only == "write" else judge(path)
        except Exception as error:
            print(f"{seed}: {outcome}: {' '.join(str(error).split()):.400}", flush=True)
        outcomes[outcome] += 1
    print(dict(outcomes))
    return bool(outcomes["differs"]) or 10 * outcomes["refuses"] > options.count


if __name__ == "__main__":
    sys.exit(main())
