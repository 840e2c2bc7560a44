"""The manual's recipes for other libraries' loops, each beside its eager run and through a checkpoint.

Most are compiled with `strict=True`, so that tensor work in PyTorch is an error.
"""

import copy
import functools
import pickle
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import flatgrad.torch as ft
from tests.support import ROOT

pytestmark = pytest.mark.thorough

strictly = functools.partial(ft.compile, strict=True)


def native_calls(function):
    return sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) calls of", ft.explain(function)))


def assert_same_state(module, expected, atol=2e-5):
    torch.testing.assert_close(module.state_dict(), expected.state_dict(), rtol=1e-4, atol=atol)


# Stable-Baselines3


def follow_recipe(name, model):
    """Runs the manual's lines, and returns all that they compile."""
    manual, compiled = (ROOT / "docs/pytorch.md").read_text(encoding="utf-8"), []
    (recipe,) = re.findall(rf"^```py\n(.* # {name}\n.*\n.*\n)```", manual, re.MULTILINE)

    def compile(function):
        compiled.append(strictly(function))
        return compiled[-1]

    exec(recipe, {"model": model, "ft": SimpleNamespace(compile=compile)})
    return compiled


AGENTS = {
    "PPO": ("CartPole-v1", {"n_steps": 32, "batch_size": 16, "n_epochs": 2}),
    "SAC": ("Pendulum-v1", {"learning_starts": 24, "batch_size": 16, "buffer_size": 200}),
    "DQN": ("CartPole-v1", {"learning_starts": 8, "target_update_interval": 10, "buffer_size": 200}),
}


@pytest.fixture
def fixed_noise(monkeypatch):
    """Programs draw other numbers than PyTorch, so runs agree only on noise that is a function of the policy."""

    def action(self, sample_shape=()):
        return (self.probs.cumsum(-1) < (self.probs[..., :1] * 40).sin().abs()).sum(-1).clamp(max=1)

    monkeypatch.setattr(torch.distributions.Categorical, "sample", action)
    monkeypatch.setattr(torch.distributions.Normal, "rsample", lambda self: self.loc + self.scale * 0.7)


@pytest.mark.usefixtures("fixed_noise")
@pytest.mark.parametrize("name", AGENTS)
def test_stable_baselines_agents_learn_and_resume_as_in_pytorch(name, tmp_path):
    agent, (task, options) = getattr(pytest.importorskip("stable_baselines3"), name), AGENTS[name]

    def run(recipe):
        model = agent("MlpPolicy", task, lambda left: 3e-4 * (1 + left), seed=0, **options)
        compiled = recipe(model)
        model.learn(32).save(tmp_path / "agent.zip")
        model.policy.save(tmp_path / "policy.pt")
        resumed = agent.load(tmp_path / "agent.zip", model.get_env())
        assert_same_state(resumed.policy, model.policy, 0)
        # Into the compiled agent, whose programs must take up the loaded weights and the optimizer's state.
        model.learn(32).set_parameters(tmp_path / "agent.zip")
        return model.learn(32), compiled

    (expected, _), (model, compiled) = run(lambda _: ()), run(functools.partial(follow_recipe, name))
    assert_same_state(model.policy, expected.policy, 1e-4)
    assert min(map(native_calls, compiled)) >= 12


def test_a_compiled_policy_draws_actions_by_its_probabilities_and_repeats_under_a_seed():
    policy = pytest.importorskip("stable_baselines3").PPO("MlpPolicy", "CartPole-v1", seed=0).policy
    policy.action_net.bias.data = torch.tensor([0.0, 1.0])
    forward, observations = strictly(policy.forward), torch.zeros(4000, 4)
    with torch.no_grad():
        torch.manual_seed(1)
        (actions, _, log_probs), (others, _, _) = forward(observations), forward(observations)
        torch.manual_seed(1)
        assert forward(observations)[0].equal(actions)
    assert not actions.equal(others)
    assert actions.float().mean() == pytest.approx(0.731, abs=0.03)  # the logistic function of 1
    torch.testing.assert_close(log_probs, torch.tensor([0.0, 1.0]).log_softmax(0)[actions])


# Lightning


def lightning_module(lightning):
    class Classifier(lightning.LightningModule):
        def __init__(self, width=16):
            super().__init__()
            self.save_hyperparameters()
            self.net = nn.Sequential(nn.Linear(6, width, bias=False), nn.BatchNorm1d(width), nn.ReLU())
            self.head = nn.Linear(width, 3)

        def forward(self, x):
            return self.head(self.net(x))

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self(batch[0]), batch[1]) * (1 + self.current_epoch / 10)
            self.log("loss", loss, on_epoch=True)
            return loss

        def validation_step(self, batch, batch_idx):
            self.log("validation", F.cross_entropy(self(batch[0]), batch[1]))

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)]

    return Classifier


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("method", ["forward", "training_step"])
def test_a_lightning_module_trains_and_resumes_as_in_pytorch(method, tmp_path):
    lightning = pytest.importorskip("lightning")
    kind, generator = lightning_module(lightning), torch.Generator().manual_seed(0)
    rows = torch.randn(64, 6, generator=generator), torch.randint(3, (64,), generator=generator)
    batches = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows), 8)

    def run(compile):
        def fit(epochs, checkpoint=None):
            torch.manual_seed(epochs)
            module = kind()
            setattr(module, method, compile(getattr(module, method)))
            quiet = dict.fromkeys(
                ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
            )
            trainer = lightning.Trainer(
                accelerator="cpu", max_epochs=epochs, gradient_clip_val=0.5, accumulate_grad_batches=2, **quiet
            )
            trainer.fit(module, batches, batches, ckpt_path=checkpoint)
            trainer.save_checkpoint(tmp_path / "last.ckpt")
            return module, trainer.callback_metrics

        fit(1)
        return fit(3, tmp_path / "last.ckpt")

    (expected, expected_metrics), (module, metrics) = run(lambda plain: plain), run(strictly)
    assert_same_state(module, expected)
    assert_same_state(kind.load_from_checkpoint(tmp_path / "last.ckpt"), expected)
    torch.testing.assert_close(metrics, expected_metrics)
    assert native_calls(getattr(module, method)) >= 16


# Hugging Face

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
REVIEWS = ["a dull film", "what a joy", "far too long", "we loved it", "a poor script", "warm and funny"] * 2


def test_hugging_faces_trainer_tunes_and_resumes_as_in_pytorch(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    except OSError:
        pytest.skip(f"{MINILM} cannot be downloaded")
    rows = [
        dict(tokenizer(text[: 9 + 3 * i], padding="max_length", max_length=8), label=i % 2)
        for i, text in enumerate(REVIEWS)
    ]

    def run(compile, folder, checkpoint=None):
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            MINILM, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
        )
        arguments = transformers.TrainingArguments(
            folder, use_cpu=True, max_steps=3, per_device_train_batch_size=4, save_steps=2, logging_steps=1
        )
        trainer = transformers.Trainer(compile(model), arguments, train_dataset=rows)
        trainer.train(checkpoint)
        return trainer

    def figures(trainer):
        return [each[name] for each in trainer.state.log_history[:3] for name in ("loss", "grad_norm")]

    expected, trainer = run(lambda plain: plain, tmp_path / "eager"), run(strictly, tmp_path)
    resumed = run(lambda _: trainer.model, tmp_path / "resumed", str(tmp_path / "checkpoint-2"))
    assert figures(resumed) == pytest.approx(figures(expected), rel=2e-3)
    saved = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "resumed" / "checkpoint-3")
    batch = dict(tokenizer(REVIEWS, padding=True, return_tensors="pt"))
    torch.testing.assert_close(saved(**batch).logits, expected.model(**batch).logits, rtol=0, atol=1e-4)
    assert saved.config.architectures == ["BertForSequenceClassification"]
    assert native_calls(trainer.model) == 4


# PyTorch Geometric


@pytest.fixture
def pyg():
    """PyG 2.8 calls `torch.jit.script` while it is imported, and PyTorch 2.16 has none."""
    with mock.patch.object(torch.jit, "script", lambda plain: plain, create=True):
        return pytest.importorskip("torch_geometric")


@pytest.mark.parametrize("name", ["GCN", "GraphSAGE"])
def test_a_pyg_network_trains_and_resumes_as_in_pytorch(name, pyg, tmp_path):
    generator = torch.Generator().manual_seed(0)
    graph = pyg.data.Data(
        x=torch.randn(30, 5, generator=generator),
        edge_index=torch.randint(30, (2, 90), generator=generator),
        y=torch.randint(3, (30,), generator=generator),
        train_mask=torch.arange(30) % 3 > 0,
    )

    def run(compile):
        torch.manual_seed(0)
        model = getattr(pyg.nn, name)(-1, 8, 2, 3)  # its first layer finds its size in the first call
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @compile
        def step(data):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])
            loss.backward()
            optimizer.step()
            return loss.item()

        losses = [step(graph) for _ in range(4)]
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "last.pt")
        step(graph)
        for owner, state in zip((model, optimizer), torch.load(tmp_path / "last.pt"), strict=True):
            owner.load_state_dict(state)
        return model, losses + [step(graph) for _ in range(3)], step

    (expected, expected_losses, _), (model, losses, step) = run(lambda plain: plain), run(strictly)
    assert losses == pytest.approx(expected_losses, rel=1e-4)
    assert_same_state(model, expected)
    assert native_calls(step) >= 7


def test_batches_of_pyg_graphs_share_a_few_programs(pyg):
    """`GATConv` drops the self-loops of each batch with a mask, and no two batches have as many edges."""
    torch.manual_seed(0)
    graphs = [pyg.data.Data(torch.randn(n, 3), torch.randint(n, (2, 2 * n)), y=n % 2) for n in range(33, 49)]

    def run(compile):
        torch.manual_seed(0)
        layer = pyg.nn.GATConv(3, 2)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)

        @compile
        def step(batch):
            optimizer.zero_grad()
            F.cross_entropy(pyg.nn.global_mean_pool(layer(batch.x, batch.edge_index), batch.batch), batch.y).backward()
            optimizer.step()

        for batch in pyg.loader.DataLoader(graphs, 2):
            step(batch)
        return layer, step

    layer, step = run(ft.compile(strict=True))
    assert_same_state(layer, run(lambda plain: plain)[0])
    assert native_calls(step) == 8
    assert ft.explain(step).count("calls of") <= 3


# Copies


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_of_a_compiled_policy_trains_its_own_weights(duplicate):
    model = pytest.importorskip("stable_baselines3").DQN("MlpPolicy", "CartPole-v1", buffer_size=8, seed=0)
    plain, observations = copy.deepcopy(model.policy), torch.linspace(-1, 1, 12).reshape(3, 4)

    def train(policy):
        policy.optimizer.zero_grad()
        policy.q_net(observations).square().sum().backward()
        policy.optimizer.step()

    follow_recipe("DQN", model)
    train(model.policy)
    train(plain)
    twin = duplicate(model.policy)
    train(twin)
    assert_same_state(model.policy, plain)
    train(plain)
    assert_same_state(twin, plain)
