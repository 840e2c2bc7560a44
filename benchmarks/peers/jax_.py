from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.workloads import LEARNING_RATE


def forward(workload, take, x):
    """`take(index, shapes)` gives a layer's weights, then its bias. Arrays are channels last; sequences time first."""
    x = x.swapaxes(0, 1) if workload.is_sequence else x
    for index, (kind, *sizes) in enumerate((*workload.layers, ("output", workload.classes))):
        if kind == "conv":
            weights, bias = take(index, [(sizes[1], sizes[1], x.shape[-1], sizes[0])])
            x = jax.lax.conv_general_dilated(x, weights, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(x + bias)
        elif kind == "pool":  # faster on the CPU than reduce_window, whose gradient is a scatter
            rows, height, width, channels = x.shape
            x = x.reshape(rows, height // sizes[0], sizes[0], width // sizes[0], sizes[0], channels).max((2, 4))
        elif kind == "lstm":
            weights, recurrent, bias = take(index, [(x.shape[-1], 4 * sizes[0]), (sizes[0], 4 * sizes[0])])
            zeros = jnp.zeros((x.shape[1], sizes[0]))
            _, x = jax.lax.scan(partial(lstm_cell, recurrent), (zeros, zeros), x @ weights + bias)
        else:
            x = x.reshape(len(x), -1) if x.ndim == 4 else x
            weights, bias = take(index, [(x.shape[-1], sizes[0])])
            x = x @ weights + bias if kind == "output" else jax.nn.relu(x @ weights + bias)
    return x


def lstm_cell(recurrent, state, projected):
    h, c = state
    candidate, forget, output, entry = jnp.split(projected + h @ recurrent, 4, axis=1)
    c = jax.nn.sigmoid(forget) * c + jax.nn.sigmoid(entry) * jnp.tanh(candidate)
    h = jax.nn.sigmoid(output) * jnp.tanh(c)
    return (h, c), h


def trainer(workload, threads, scan=False):
    x, y = workload.data()
    x, y = jnp.asarray(np.moveaxis(x, 1, -1)), jnp.asarray(y)
    params, rng, optimizer = {}, np.random.default_rng(0), optax.adam(LEARNING_RATE)

    def create(index, shapes):
        draw = jax.nn.initializers.glorot_uniform()
        params[index] = [
            *(draw(jax.random.key(rng.integers(2**31)), shape) for shape in shapes),
            jnp.zeros(shapes[0][-1]),
        ]
        return params[index]

    forward(workload, create, x[:1])

    def loss_of(params, features, labels):
        logits = forward(workload, lambda index, _: params[index], features)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels.T).mean()

    def step(state, rows, x, y):
        loss, gradients = jax.value_and_grad(loss_of)(state[0], x[rows], y[rows])
        updates, optimizer_state = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), optimizer_state), loss

    one_step = jax.jit(step, donate_argnums=0)
    one_epoch = jax.jit(
        lambda state, order, x, y: jax.lax.scan(partial(step, x=x, y=y), state, order), donate_argnums=0
    )
    state = params, optimizer.init(params)

    def train(epochs):
        nonlocal state
        for _ in range(epochs):
            order, losses = rng.permutation(len(x)).astype(np.int32).reshape(-1, workload.batch_size), []
            if scan:
                state, losses = one_epoch(state, order, x, y)
            for rows in () if scan else order:
                state, loss = one_step(state, rows, x, y)
                losses.append(loss)
        jax.block_until_ready(state)
        return lambda: float(np.mean(jax.device_get(losses)))

    return train
