"""Whole networks on the GPU path: simulated everywhere, and on CUDA where there is a GPU."""

import gc
import pickle
from unittest.mock import MagicMock

import numpy as np
import pytest

import flatgrad as fg
from flatgrad.backends import make_backend
from flatgrad.core.ops import Ops
from tests.backends.torch.simulated_gpu import SimulatedGpu, needs_gpu, simulate_gpu, torch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Triton's interpreter computes with NumPy

RNG = np.random.default_rng(0)
FEATURES, CLASSES = RNG.normal(size=(14, 5)), RNG.integers(0, 3, 14)


def dense(norm=fg.BatchNormalization, **options):
    layers = [fg.Dense(6, "tanh", dropout=0.2), norm(), fg.Output(3)]
    options = {"updater": fg.Adam(fg.ExponentialSchedule(0.05, 0.9)), "l2": 0.01} | options
    return fg.MultiLayerNetwork(layers, (5,), seed=0, backend="torch", **options), FEATURES, CLASSES


def convolutional(**options):
    layers = [fg.Conv2D(2, 2), fg.PReLU((2, 3)), fg.Conv2D(2, 2, activation="relu"), fg.MaxPool2D(2), fg.Output(3)]
    net = fg.MultiLayerNetwork(layers, (1, 6, 6), seed=0, updater=fg.Nesterovs(0.1), backend="torch", **options)
    return net, np.random.default_rng(1).normal(size=(12, 1, 6, 6)), CLASSES[:12]


def recurrent(**options):
    layers = [fg.EmbeddingSequence(3, 2), fg.LSTM(3), fg.RnnOutput(3)]
    options |= {"tbptt_length": 2, "gradient_normalization": "clip_l2_per_layer", "updater": fg.RmsProp(0.01)}
    steps = np.random.default_rng(2).integers(0, 3, (4, 6))
    return fg.MultiLayerNetwork(layers, (1, None), seed=0, backend="torch", **options), steps, steps[::-1]


@pytest.fixture(params=["simulated", "simulated triton", pytest.param("cuda", marks=needs_gpu)])
def any_gpu(request, monkeypatch):
    if request.param != "cuda":
        simulate_gpu(monkeypatch, triton=request.param.endswith("triton"))


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=needs_gpu)])
def gpu(request, monkeypatch):
    if request.param != "cuda":
        simulate_gpu(monkeypatch, triton=False)


def assert_same_state(net, expected, tolerance):
    for actual, wanted in [(net.params, expected.params), (net.updater.state, expected.updater.state)]:
        np.testing.assert_allclose(net.to_numpy(actual), wanted, rtol=tolerance, atol=tolerance)
    assert net.iteration == expected.iteration


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize(("build", "dtype"), [(dense, "float64"), (convolutional, "float32"), (recurrent, "float64")])
def test_training_is_as_on_the_cpu(build, dtype):
    (net, x, y), (expected, _, _) = build(device="cuda", dtype=dtype), build(dtype=dtype)
    tolerance = 1e-9 if dtype == "float64" else 1e-5
    scores = [each.fit(x, y, batch_size=4).scores for each in (net, expected)]
    np.testing.assert_allclose(*scores, rtol=tolerance)
    assert_same_state(net, expected, tolerance)
    np.testing.assert_allclose(net.predict(x), expected.predict(x), atol=tolerance)


@pytest.mark.usefixtures("any_gpu")
@pytest.mark.parametrize(
    "rule",
    [fg.Sgd, fg.Nesterovs, fg.Adam, fg.AdaMax, fg.Nadam, fg.AMSGrad, fg.AdaBelief, fg.AdaGrad, fg.AdaDelta, fg.RmsProp],
)
def test_every_update_rule_is_as_on_the_cpu(rule):
    options = {"updater": rule(), "dtype": "float64", "l1": 0.01, "weight_decay": 0.1, "seed": 0, "backend": "torch"}
    net, expected = (fg.MultiLayerNetwork([fg.Output(3)], 5, device=device, **options) for device in ("cuda", "cpu"))
    for gradient in np.random.default_rng(0).normal(size=(3, net.n_params)):
        net.apply_gradients(gradient, 2)
        expected.apply_gradients(gradient, 2)
    assert_same_state(net, expected, 1e-12)


@pytest.mark.usefixtures("gpu")
def test_a_bad_loss_stops_training_where_the_cpu_stops():
    (net, x, y), (expected, _, _) = (dense(fg.LayerNormalization, device=d, dtype="float64") for d in ("cuda", "cpu"))
    weights = np.where(np.arange(len(x)) // 2 == 3, 1.7e308, 1)
    for each in (net, expected):
        each.fit(x, y, batch_size=2, sample_weight=np.ones(len(x)))
        with pytest.raises(fg.TrainingError, match="at iteration 10"):
            each.fit(x, y, batch_size=2, shuffle=False, sample_weight=weights)
    assert_same_state(net, expected, 1e-9)
    np.testing.assert_allclose(net.to_numpy(net.gradients), expected.gradients, atol=1e-9)


@pytest.mark.usefixtures("gpu")
def test_the_flat_vectors_are_live_tensors():
    net, x, _ = dense(device="cuda")
    assert all(isinstance(vector, torch.Tensor) for vector in (net.params, net.gradients, net.updater.state))
    net.predict(x)
    net.param_table["2_W"][...] = 0
    net.param_table["2_b"] = np.log([1, 2, 5])
    np.testing.assert_allclose(net.predict(x), np.tile([1 / 8, 2 / 8, 5 / 8], (len(x), 1)), rtol=1e-6)


@pytest.mark.usefixtures("gpu")
def test_files_and_copies_move_between_devices(tmp_path):
    net, x, y = dense(device="cuda", dtype="float64")
    net.fit(x, y, batch_size=7)
    net.set_learning_rate(0.01, layer=0)
    fg.save(net, tmp_path / "model.zip")
    on_cpu = fg.load(tmp_path / "model.zip", backend="torch")
    moved = [
        fg.load(tmp_path / "model.zip", device="cuda"),
        on_cpu.copy(device="cuda"),
        pickle.loads(pickle.dumps(net)),
    ]
    for each in (net, on_cpu, *moved):
        each.fit(x, y, batch_size=7)
    for each in (net, *moved):
        assert isinstance(each.params, torch.Tensor)
        assert_same_state(each, on_cpu, 1e-9)


def test_a_step_is_captured_once_and_then_replayed(monkeypatch):
    gpu = simulate_gpu(monkeypatch, triton=False)
    net, x, y = dense(fg.LayerNormalization, device="cuda")
    net.predict(x)
    assert gpu.captures == 0
    net.fit(x, y, batch_size=2, epochs=3)
    assert (gpu.captures, gpu.replays) == (1, 3 * 7 - 2)


def test_data_that_does_not_fit_is_sent_as_it_is_needed(monkeypatch):
    gpu = simulate_gpu(monkeypatch, triton=False)
    (net, x, y), (expected, _, _) = dense(fg.LayerNormalization, device="cuda"), dense(fg.LayerNormalization)
    gpu.room = 50
    for each in (net, expected):
        each.fit(x, y, batch_size=2)
    assert_same_state(net, expected, 1e-6)


def test_a_network_that_does_not_fit_is_refused(monkeypatch):
    gpu = simulate_gpu(monkeypatch, triton=False)
    gpu.device, gpu.room = torch.device("meta"), 50
    net, x, _ = dense(device="cuda")
    with pytest.raises(fg.ConfigurationError, match="does not fit on"):
        net.predict(x)


def recorded_programs(monkeypatch, build, **options):
    """The programs of one training step, compiled but not run."""
    programs = []

    def keep(program, steps, feeds):
        programs.append(program)
        return steps

    monkeypatch.setattr("flatgrad.backends.torch.replay.ReplayedProgram.run", keep)
    monkeypatch.setattr("flatgrad.network.segmenting.remember", lambda *_: None)  # it reads state between steps
    net, x, y = build(device="cuda", **options)
    net.fit(x, y, max_steps=1)
    return programs


@pytest.mark.parametrize("build", [dense, convolutional, recurrent])
def test_a_step_never_reads_a_value_on_the_host(monkeypatch, build):
    """Tensors on the "meta" device have no values, so whatever would wait for the GPU fails on them."""
    simulate_gpu(monkeypatch, triton=False).device = torch.device("meta")
    program, *others = recorded_programs(monkeypatch, build)
    for each in (program, *others):
        each._launch()
    with pytest.raises(NotImplementedError, match="meta"):
        program._status.tolist()


def kernel_sources(monkeypatch, run):
    """The Triton kernels that `run` asks for, none of which is launched."""
    pytest.importorskip("triton", reason="PyTorch came without Triton")
    sources = []

    class Idle:
        def __init__(self, source):
            sources.append(source)

        def __getitem__(self, grid):
            return lambda *pointers: None

    with monkeypatch.context() as patch:
        patch.setattr("flatgrad.backends.torch.backend.find_gpu", lambda device: SimulatedGpu(has_triton=True))
        patch.setattr("flatgrad.backends.torch.fused.jit", Idle)
        run(patch)
    return sources


def test_the_update_is_one_kernel_per_block(monkeypatch):
    layers = [fg.Dense(40), fg.Dense(40), fg.Output(3, updater=fg.RmsProp())]

    def update(patch):
        fg.MultiLayerNetwork(layers, 5, updater=fg.Adam(), device="cuda").apply_gradients()

    sources = kernel_sources(monkeypatch, update)
    bookkeeping = [source for source in sources if "(row < 1)" in source]
    assert len(sources) - len(bookkeeping) == 2
    assert [source.count("tl.sqrt") for source in sources if source not in bookkeeping] == [1, 1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_kernels_compile_to_machine_code(monkeypatch, tmp_path, dtype):
    """Triton's interpreter accepts more than its compiler, which needs no GPU either."""

    def record(patch):
        ops = Ops(make_backend(dtype, device="cuda"))
        x, flag = ops.random(ops.empty((5000, 3)), ops.constant([1, 2]), 7), ops.constant([0])
        formula = fg.expr.where(~(x < 0.1) | fg.expr.equal(x, 1), fg.expr.tanh(x), fg.expr.log(fg.expr.sqrt(x)))
        ops.store("out", ops.max(formula * fg.expr.is_finite(x), 0) + ops.sum(x.flip(0)))
        ops.stop_if(flag)
        ops.compile()
        fg.MultiLayerNetwork([fg.Output(3)], 500, updater=fg.Adam(), device="cuda", dtype=dtype).apply_gradients()

    sources = kernel_sources(monkeypatch, record)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    import triton
    from triton.backends.compiler import GPUTarget

    from flatgrad.backends.torch.fused import jit

    for kernel in map(jit, set(sources)):
        signature = dict.fromkeys(kernel.arg_names, dtype.replace("float", "*fp"))
        compiled = triton.compile(triton.compiler.ASTSource(kernel, signature), target=GPUTarget("cuda", 90, 32))
        assert compiled.asm["cubin"]


def test_a_capture_runs_alone_and_without_garbage_collection(monkeypatch):
    from flatgrad.backends.torch import gpu

    def step():
        seen.append((gpu._capture_lock.locked(), gc.isenabled()))

    seen = []
    for name in ("current_stream", "Stream", "stream", "CUDAGraph", "graph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    for _ in range(2):
        gpu.Gpu(torch.device("cuda", 0)).capture(step)
        step()
    assert seen == [(True, False), (True, False), (False, True)] * 2


def test_a_missing_gpu_is_a_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(fg.ConfigurationError, match=r"device is 'cuda', but PyTorch .* no GPU.*device=\"cpu\""):
        dense(device="cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(fg.ConfigurationError, match='last GPU of this machine is "cuda:1"'):
        dense(device="cuda:2")


@pytest.mark.parametrize("device", ["gpu", "mps", "cuda:", "cuda:-1", 0, None])
def test_an_unknown_device_is_a_clear_error(device):
    with pytest.raises(fg.ConfigurationError, match='device must be "cpu", "cuda"'):
        dense(device=device)


def test_on_the_cpu_the_flat_vectors_are_numpy_arrays_and_no_setting_changes():
    def settings():
        return (
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.get_default_dtype(),
            torch.get_rng_state().tolist(),
        )

    before = settings()
    net, x, y = dense()
    with torch.inference_mode():  # a program made in one mode must run in another
        net.fit(x, y)
    with torch.autocast("cpu"):
        net.fit(x, y)
    assert all(type(vector) is np.ndarray for vector in (net.params, net.gradients, net.updater.state))
    assert settings() == before
    expected, _, _ = dense()
    expected.fit(x, y, epochs=2)
    np.testing.assert_array_equal(net.params, expected.params)
