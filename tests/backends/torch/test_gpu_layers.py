"""Every kind of layer and vertex on the GPU path, against the CPU backend."""

import numpy as np
import pytest

from tests.backends.torch.simulated_gpu import needs_gpu, simulate_gpu
from tests.formats.export.cases import CASES, as_dict

ROUNDS = 3
"""A program is launched, then captured, then replayed."""


@pytest.mark.parametrize("gpu", ["simulated", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients_are_as_on_the_cpu(monkeypatch, gpu, name):
    if gpu == "simulated":
        simulate_gpu(monkeypatch, triton=False)
    case, rng = CASES[name], np.random.default_rng(0)
    expected = case.build(dtype="float64")
    net = expected.copy(device="cuda", backend="torch")
    x, mask = case.inputs(expected, 4, 8, case.has_sequences)
    for _ in range(ROUNDS):
        net.params = expected.params = expected.params * rng.uniform(0.9, 1.1, net.n_params)
        outputs = as_dict(net, expected.predict(x, mask=mask))
        for output, values in as_dict(net, net.predict(x, mask=mask)).items():
            np.testing.assert_allclose(values, outputs[output], rtol=1e-9, atol=1e-9, err_msg=output)
        errors = {output: rng.normal(size=values.shape) for output, values in outputs.items()}
        for each in (net, expected):
            each.predict(x, mask=mask, training=True)
        found, wanted = (each.backpropagate(x, errors, mask=mask) for each in (net, expected))
        for key, values in as_dict(net, found).items():
            np.testing.assert_allclose(values, as_dict(net, wanted)[key], rtol=1e-9, atol=1e-9, err_msg=key)
        np.testing.assert_allclose(net.to_numpy(net.gradients), expected.gradients, rtol=1e-9, atol=1e-9)
