"""A whole run of Stable-Baselines3's default PPO on CartPole, as it is and with the manual's recipe.

Each run has a new process. Its time runs from before flatgrad is imported to the end of `learn`, so it holds all
compiling. The reward is the mean over 20 episodes of the final policy, and 500 at best.
"""

import argparse
import time

from benchmarks.harness import Contestant, print_table

STEPS = 50_000


def learning(is_compiled, seed):
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    def work(steps):
        started = time.process_time()
        model = PPO("MlpPolicy", "CartPole-v1", seed=seed, device="cpu")
        if is_compiled:
            import flatgrad.torch as ft

            policy = model.policy
            policy.forward, policy.evaluate_actions = ft.compile(policy.forward), ft.compile(policy.evaluate_actions)
            policy.optimizer.step = ft.compile(policy.optimizer.step)
        model.learn(steps)
        cpu_seconds = time.process_time() - started
        return lambda: (cpu_seconds, evaluate_policy(model, model.get_env(), 20)[0])

    return work


def run(is_compiled, steps, seed, threads):
    with Contestant(threads) as contestant:
        seconds, (cpu_seconds, reward) = contestant.prepare("ppo:learning", is_compiled, seed).run(steps)
    return seconds, cpu_seconds, reward


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1, help="PyTorch is fastest with one on so small a network")
    options = parser.parse_args()
    run(True, 1, options.seed, options.threads)  # fills the cache of kernels
    results = {
        name: run(is_compiled, options.steps, options.seed, options.threads)
        for name, is_compiled in (("PyTorch", False), ("Compiled", True))
    }
    print_table(
        [f"PPO, {options.steps:,} steps", "Time", "CPU time", "Gain", "Final reward"],
        *(
            [name, f"{seconds:.1f} s", f"{cpu:.1f} s", f"{results['PyTorch'][0] / seconds:.2f}x", f"{reward:.0f}"]
            for name, (seconds, cpu, reward) in results.items()
        ),
    )


if __name__ == "__main__":
    main()
