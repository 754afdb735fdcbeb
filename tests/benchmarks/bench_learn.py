"""Regret and CPU time of `learn`, on logs whose true rewards are known.

    python tests/benchmarks/bench_learn.py DATA_DIR [--refit] [--only NAME ...]

Each UCI set is split 70/30, and each training row is logged once, by a uniform logger
with clean rewards and by a weak, skewed one with noisy rewards. Three synthetic logs
have a large shared effect and small differences between actions. Regret is measured on
held-out contexts as a share of the uniform policy's, and floored at 0.01.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import offpolicy_nb as op
from offpolicy_nb.core.problems import (
    classification_problem,
    epsilon_greedy,
    synthetic_problem,
)


def weak_logger(x, label):
    """Follows a classifier that saw two rows a class, and explores 20% of the time."""
    model = make_pipeline(StandardScaler(), LogisticRegression())
    classes = np.unique(label[: len(label) // 2])
    few = np.concatenate([np.flatnonzero(label == c)[:2] for c in classes])
    guess = model.fit(x[few], label[few]).predict(x)
    return epsilon_greedy(guess, label.max() + 1, 0.2)


def uci_logs(folder, seed):
    for path in sorted(folder.glob("*.csv.gz")):
        table = pd.read_csv(path).sample(frac=1, random_state=seed)
        label = np.unique(table.pop("label"), return_inverse=True)[1]
        x, cut = table.to_numpy(float), int(0.7 * len(table))
        for name, problem in {
            "uniform": classification_problem(x, label),
            "skewed": classification_problem(x, label, weak_logger(x, label), 1, 0.1),
        }.items():
            log = problem.sample(seed=seed).log.take(slice(cut))
            yield f"{path.name.split('.')[0]}, {name}", log, x[cut:], problem.q[cut:]


def synthetic_logs(seed):
    for k, skew in [(2, 0.0), (5, 0.5), (10, 1.0)]:
        problem = synthetic_problem(k, 10, shared=2, effect=0.3, skew=skew, seed=seed)
        log = problem.sample(20_000, seed).log
        yield f"synthetic, {k} actions", log, problem.context, problem.q


def regret(policy, x, q):
    best = q.max(axis=1).mean()
    return max(
        (best - (policy.predict_proba(x) * q).sum(1).mean()) / (best - q.mean()), 0.01
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--refit", action="store_true")
    parser.add_argument("--only", nargs="+", default=[""])
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    logs = [*uci_logs(args.data / "uci", args.seed), *synthetic_logs(args.seed)]
    results = []
    for name, log, x, q in logs:
        if any(word in name for word in args.only):
            start = time.process_time()
            policy = op.learn(log, refit=args.refit).policy
            seconds, share = time.process_time() - start, regret(policy, x, q)
            results.append((share, seconds))
            print(f"{name:24} {share:6.3f} {seconds:6.1f} s  {policy.name}", flush=True)
    shares, seconds = np.transpose(results)
    print(f"geometric mean {np.exp(np.log(shares).mean()):.3f}, {seconds.sum():.0f} s")


if __name__ == "__main__":
    main()
