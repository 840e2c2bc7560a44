"""Whole jobs, in any order of steps, beside a network whose every parameter has a plain optimizer of its own."""

import copy
import io
import pickle
from dataclasses import dataclass, field

import numpy as np
import pytest

import flatgrad as fg

pytestmark = pytest.mark.filterwarnings("ignore:The model is saved")

X = np.random.default_rng(0).normal(size=(12, 3))
Y = np.sin(X[:, :2] + X[:, 1:])
BATCH, DEPTH = 4, 3
RULES = {"adam": fg.Adam, "adamax": fg.AdaMax, "nesterovs": fg.Nesterovs, "sgd": fg.Sgd}


@dataclass
class Rate:
    """`value`, times 0.97 for each iteration or epoch since `start` if it falls `by` those."""

    value: float
    by: str | None
    start: dict = field(default_factory=lambda: {"iteration": 0, "epoch": 0})

    def at(self, counts):
        return self.value * (0.97 ** (counts[self.by] - self.start[self.by]) if self.by else 1)

    def setting(self):
        return fg.ExponentialSchedule(self.value, 0.97, by=self.by) if self.by else self.value


class Parameter:
    def __init__(self, values):
        self.values = np.array(values)
        self.forget()

    def forget(self):
        self.m = self.v = self.steps = 0

    def update(self, rule, rate, g):
        self.steps += 1
        if rule == "sgd":
            step = rate * g
        elif rule == "nesterovs":
            self.v = 0.9 * self.v - rate * g
            step = rate * g - 0.9 * self.v
        else:
            self.m = 0.9 * self.m + 0.1 * g
            step = rate * self.m / (1 - 0.9**self.steps)
            if rule == "adam":
                self.v = 0.999 * self.v + 0.001 * g * g
                step = step * np.sqrt(1 - 0.999**self.steps) / (np.sqrt(self.v) + 1e-8)
            else:
                self.v = np.maximum(abs(g), 0.999 * self.v)
                step = step / self.v
        self.values = self.values - step


@dataclass
class Layer:
    rule: str
    rate: Rate
    params: list
    frozen: bool = False


class Job:
    """Each method does one thing to the network, and the same to its twin in NumPy."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        layers = [fg.Dense(4, "tanh"), fg.Dense(4, "tanh"), fg.Output(2, "identity", "l2")]
        self.net = fg.MultiLayerNetwork(layers, (3,), updater=fg.Adam(0.01), dtype="float64", seed=seed, threads=1)
        self.layers = [Layer("adam", Rate(0.01, None), self.read(index)) for index in range(DEPTH)]
        self.counts = {"iteration": 0, "epoch": 0}

    def read(self, index):
        return [Parameter(self.net.param_table[f"{index}_{key}"]) for key in "Wb"]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def some_rate(self):
        return Rate(self.pick(0.01, 0.003), self.pick(None, None, "iteration", "epoch"))

    def some_layers(self):
        index = self.pick(None, *range(DEPTH))
        return ((), self.layers) if index is None else ((index,), [self.layers[index]])

    def plain_step(self, x, y):
        inputs = [x]
        for layer in self.layers:
            z = inputs[-1] @ layer.params[0].values + layer.params[1].values
            inputs.append(np.tanh(z))
        error = 2 * (z - y) / len(x)
        for layer, a in zip(self.layers[::-1], inputs[-2::-1], strict=True):
            gradients = a.T @ error, error.sum(0, keepdims=True)
            error = error @ layer.params[0].values.T * (1 - a * a)
            for param, gradient in zip(() if layer.frozen else layer.params, gradients, strict=False):
                param.update(layer.rule, layer.rate.at(self.counts), gradient)
        self.counts["iteration"] += 1

    def plain_epoch(self):
        for start in range(0, len(X), BATCH):
            self.plain_step(X[start : start + BATCH], Y[start : start + BATCH])
        self.counts["epoch"] += 1

    def fit(self):
        self.net.fit(X, Y, epochs=2, batch_size=BATCH, shuffle=False)
        self.plain_epoch()
        self.plain_epoch()

    def own_loop(self):
        if self.pick(True, False):
            self.net.train_batch(X[:BATCH], Y[:BATCH])
        else:
            self.net.compute_gradients(X[:BATCH], Y[:BATCH])
            self.net.params -= self.net.updater.update(self.net.gradients, BATCH)
            self.net.iteration += 1
        self.plain_step(X[:BATCH], Y[:BATCH])

    def stop_early(self):
        """The first of three epochs is the best, and a rate changes after it."""
        first, rate, index = self.net.epoch + 1, self.some_rate(), self.pick(*range(DEPTH))

        class ChangeRate(fg.Callback):
            def on_epoch_end(self, net, history):
                if net.epoch == first + 1:
                    net.set_learning_rate(rate.setting(), index)

        stopping = fg.EarlyStopping(2, monitor=lambda net: net.epoch, mode="min")
        self.net.fit(X, Y, epochs=9, batch_size=BATCH, shuffle=False, callbacks=[ChangeRate(), stopping])
        self.plain_epoch()
        best = copy.deepcopy([layer.params for layer in self.layers])
        self.plain_epoch()
        self.layers[index].rate = rate
        self.plain_epoch()
        for layer, params in zip(self.layers, best, strict=True):
            layer.params = params

    def set_rate(self):
        rate, (named, layers) = self.some_rate(), self.some_layers()
        self.net.set_learning_rate(rate.setting(), *named)
        for layer in layers:
            layer.rate = rate

    def freeze(self):
        index = self.pick(0, 1)
        self.net, self.layers[index].frozen = fg.Transfer(self.net).freeze(index).build(), True

    def unfreeze(self):
        self.net = fg.Transfer(self.net).unfreeze().build()
        for layer in self.layers:
            layer.frozen = False

    def configure(self):
        rule, rate, (named, layers) = self.pick("adam", *RULES), self.some_rate(), self.some_layers()
        self.net = fg.Transfer(self.net).configure(*named, updater=RULES[rule](rate.setting())).build()
        rate.start = dict(self.counts)
        for layer in layers:
            for param in layer.params if layer.rule != rule else ():
                param.forget()
            layer.rule, layer.rate = rule, rate

    def replace_head(self):
        rate = self.some_rate()
        head = fg.Output(2, "identity", "l2", updater=fg.Adam(rate.setting()))
        self.net, rate.start = fg.Transfer(self.net).replace(-1, head).build(), dict(self.counts)
        self.layers[-1] = Layer("adam", rate, self.read(DEPTH - 1))

    def start_schedules_over(self):
        self.net.iteration = self.net.epoch = 0
        self.counts = {"iteration": 0, "epoch": 0}
        for layer in self.layers:
            layer.rate.start = dict(self.counts)

    def save_and_load(self):
        file, saves, loads = io.BytesIO(), self.pick(True, True, True, False), self.pick(True, True, True, False)
        fg.save(self.net, file, save_updater=saves)
        self.net = fg.load(file.getvalue(), load_updater=loads, threads=1)
        if not (saves and loads):
            self.forget()

    def duplicate(self):
        self.net = self.pick(fg.Network.copy, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net)))(self.net)

    def reset(self):
        if self.pick(True, False):
            self.net.updater.reset()
        else:
            self.net.updater = self.net.updater.fresh_copy()
        self.forget()

    def forget(self):
        for layer in self.layers:
            for param in layer.params:
                param.forget()


TRAINING = [Job.fit, Job.fit, Job.own_loop, Job.stop_early]
EDITS = [Job.set_rate, Job.freeze, Job.unfreeze, Job.configure, Job.replace_head, Job.save_and_load] * 2
EDITS += [Job.start_schedules_over, Job.duplicate, Job.reset]


@pytest.mark.parametrize("seed", range(8))
def test_any_job_trains_as_with_an_optimizer_per_parameter(seed):
    job, story = Job(seed), []
    for steps in [TRAINING, EDITS, EDITS] * 10 + [TRAINING]:
        (step := job.pick(*steps))(job)
        story.append(step.__name__)
        assert (job.net.iteration, job.net.epoch) == tuple(job.counts.values()), story
        for index, layer in enumerate(job.layers):
            for key, param in zip("Wb", layer.params, strict=True):
                found = job.net.param_table[f"{index}_{key}"]
                np.testing.assert_allclose(found, param.values, rtol=0, atol=1e-9, err_msg=f"{index}_{key}: {story}")
