"""Training steps on a GPU beside PyTorch eager and `torch.compile`, and the update beside the copy bandwidth.

    python -m benchmarks.gpu [WORKLOAD ...]

`--device cpu` runs the same code without a GPU, to check it. Its figures say nothing about one.
"""

import argparse
import time
from dataclasses import replace

import torch
from rich.console import Console
from rich.table import Table

import flatgrad as fg
from benchmarks.peers import flatgrad_, torch_
from benchmarks.workloads import LEARNING_RATE, WORKLOADS
from flatgrad.core.ops import Ops
from flatgrad.core.step import Step
from flatgrad.runtime.program_cache import Run

TARGET_SPEEDUPS = {"tiny": 3, "mnist": 3, "lenet": 3}
TARGET_BANDWIDTH = 0.8
WARM_UP_ROUNDS = 2
UPDATES_PER_ROUND = 20
ADAM_ACCESSES = 7
"""Per parameter, Adam reads the weight, the gradient and two moments, and writes all but the gradient."""


def best_time(work, device, rounds):
    """The least seconds that `work` took, with the device idle before and after, and its last result."""
    times = []
    for _ in range(WARM_UP_ROUNDS + rounds):
        wait_for(device)
        start = time.perf_counter()
        result = work()
        wait_for(device)
        times.append(time.perf_counter() - start)
    return min(times[WARM_UP_ROUNDS:]), result


def wait_for(device):
    if device != "cpu":
        torch.cuda.synchronize(device)


def flatgrad_epoch(workload, device):
    """Through the public `fit`, so each epoch includes sending the data to the device, which PyTorch's does not."""
    net, (x, y) = flatgrad_.build(workload, device=device, backend="torch"), workload.data()
    per_score = workload.shape[1] if workload.is_sequence else 1
    return lambda: net.fit(x, y, batch_size=workload.batch_size).epoch_scores[-1] / per_score


def torch_epoch(workload, device, *, compiled):
    torch.manual_seed(0)
    model, (x, y) = torch_.build(workload).to(device), (torch.from_numpy(a).to(device) for a in workload.data())
    if workload.is_sequence:
        x, y = x.permute(2, 0, 1).contiguous(), y.T.contiguous()
    optimizer, axis = torch.optim.Adam(model.parameters(), LEARNING_RATE, fused=True), int(workload.is_sequence)

    def loss_of(features, labels):
        return torch.nn.functional.cross_entropy(model(features).reshape(-1, workload.classes), labels.reshape(-1))

    if compiled:
        torch.compiler.reset()
        loss_of = torch.compile(loss_of, mode="reduce-overhead")

    def epoch():
        total = torch.zeros((), device=device)
        for rows in torch.randperm(x.shape[axis], device=device).split(workload.batch_size):
            optimizer.zero_grad()
            loss = loss_of(x.index_select(axis, rows), y.index_select(axis, rows))
            loss.backward()
            optimizer.step()
            total += loss.detach()
        return total.item() / workload.batches

    return epoch


def training_table(workloads, device, rounds):
    table = Table("Workload", "flatgrad", "PyTorch eager", "torch.compile", "Over eager", "Target")
    table.caption = "Microseconds per step, and in brackets the last epoch's loss"
    for workload in workloads:
        epochs = [flatgrad_epoch(workload, device), *(torch_epoch(workload, device, compiled=c) for c in (False, True))]
        results = [best_time(epoch, device, rounds) for epoch in epochs]
        cells = [f"{seconds / workload.batches * 1e6:,.0f} ({loss:.3f})" for seconds, loss in results]
        target = TARGET_SPEEDUPS.get(workload.name)
        table.add_row(workload.name, *cells, f"{results[1][0] / results[0][0]:.2f}x", f"{target}x" if target else "")
    return table


def update_bandwidth(size, device, rounds):
    """Bytes per second of Adam's update, as a training step runs it, and of a copy of as many bytes."""
    net = fg.MultiLayerNetwork([fg.Dense(size // 1024)], 1023, updater=fg.Adam(), device=device, backend="torch")
    net.gradients[:] = 0.01
    step = Step(Ops(net.engine.state.backend))
    fault = step.ops.constant([0])
    net.updater.recorder(step).apply(None, fault)
    step.guard(fault, fg.TrainingError, "The update is not finite.")
    run = Run(step)
    source = torch.ones(ADAM_ACCESSES * net.n_params // 2, device=device)
    target = torch.empty_like(source)

    def copy():
        for _ in range(UPDATES_PER_ROUND):
            target.copy_(source)

    moved = UPDATES_PER_ROUND * 2 * source.nbytes
    works = (lambda: run.complete(net.engine.state, UPDATES_PER_ROUND, {}), copy)
    return [moved / best_time(work, device, rounds)[0] for work in works]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=5, help="timed epochs, of which the fastest counts")
    parser.add_argument("--batches", type=int, help="batches in an epoch, instead of the workload's")
    parser.add_argument("--update-size", type=int, default=1 << 26, help="parameters; far more than the cache holds")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads: {', '.join(sorted(unknown))}")
    # Handing each backward pass to another thread can take PyTorch longer than a small step.
    torch.autograd.set_multithreading_enabled(False)
    chosen = [WORKLOADS[name] for name in options.workloads or WORKLOADS]
    try:
        update, copy = update_bandwidth(options.update_size, options.device, options.rounds)
    except fg.ConfigurationError as error:
        parser.error(str(error))

    console = Console()
    hardware = "the CPU" if options.device == "cpu" else torch.cuda.get_device_name(options.device)
    console.print(f"PyTorch {torch.__version__} on {hardware}")
    workloads = [replace(workload, batches=options.batches or workload.batches) for workload in chosen]
    console.print(training_table(workloads, options.device, options.rounds))
    console.print(
        f"Update: {update / 1e9:,.1f} GB/s, {update / copy:.0%} of the copy bandwidth of {copy / 1e9:,.1f} GB/s "
        f"(target: {TARGET_BANDWIDTH:.0%})"
    )


if __name__ == "__main__":
    main()
