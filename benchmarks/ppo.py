"""A whole run of Stable-Baselines3's default PPO on CartPole, as it is and with the manual's recipe.

Each run has a new process. Its time runs from before flatgrad is imported to the last update, so it holds all
compiling. The reward is the mean over 20 episodes of the final policy, and 500 at best.
"""

import argparse
import functools
from contextlib import ExitStack

from benchmarks.harness import Contestant, print_table

STEPS = 50_000
TURNS = 25
"""The two take turns, so that both meet the same machine."""


def learning(is_compiled, seed):
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    @functools.cache
    def agent():
        model = PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu")
        if is_compiled:
            import flatgrad.torch as ft

            policy = model.policy
            policy.forward, policy.evaluate_actions = ft.compile(policy.forward), ft.compile(policy.evaluate_actions)
            policy.optimizer.step = ft.compile(policy.optimizer.step)
        return model

    def work(until):
        """Learns up to that step or, for None, gives the reward."""
        if until is None:
            return evaluate_policy(agent(), agent().get_env(), 20)[0]
        agent().learn(max(until - agent().num_timesteps, 0), reset_num_timesteps=False)
        return None

    return work


def run(ways, steps, seed, threads):
    """The seconds and the reward for each way: compiled or not."""
    with ExitStack() as stack:
        runs = [stack.enter_context(Contestant(threads)).prepare("ppo:learning", way, seed) for way in ways]
        turns = [[each.run(steps * turn // TURNS)[0] for each in runs] for turn in range(1, TURNS + 1)]
        return [(sum(own), each.run(None)[1]) for own, each in zip(zip(*turns, strict=True), runs, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1, help="PyTorch is fastest with one on so small a network")
    options = parser.parse_args()
    run([True], 1, options.seed, options.threads)  # fills the cache of kernels
    results = run([False, True], options.steps, options.seed, options.threads)
    print_table(
        [f"PPO, {options.steps:,} steps", "Time", "Gain", "Final reward"],
        *(
            [name, f"{seconds:.1f} s", f"{results[0][0] / seconds:.2f}x", f"{reward:.0f}"]
            for name, (seconds, reward) in zip(("PyTorch", "Compiled"), results, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
