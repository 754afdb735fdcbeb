"""How `learn` grows with the rows, and a neural policy against obp's.

    python tests/benchmarks/bench_learn_speed.py [--rows N ...] [--obp PYTHON]

Growth: 10 features, 5 actions; give the rows in increasing order, as peak memory is the
process's. Neural policy: 20,000 rows, 10 actions, the importance-weighted objective and
one hidden layer of 100 on both sides, each timed from the log to its decisions.
"""

import argparse
import resource
import time

import numpy as np
import torch
from bench_learn import CACHE, ask_peer, store

import offpolicy_nb as op
from offpolicy_nb.core.problems import synthetic_problem
from offpolicy_nb.engine.batches import Data
from offpolicy_nb.engine.models import MLP
from offpolicy_nb.engine.recipes import Recipe, cosine
from offpolicy_nb.engine.trainer import train
from offpolicy_nb.learning.objectives import IW


def growth(rows):
    problem = synthetic_problem(5, 10)
    log, start = problem.sample(rows).log, time.process_time()
    policy = op.learn(log).policy
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    gap = problem.best - problem.value(policy)
    print(
        f"{rows:>9,} rows {seconds:6.1f} s {peak:6.0f} MB  regret {gap:.4f}", flush=True
    )


def neural_policy(log, new):
    fields = {
        "action": log.action_index,
        "reward": log.reward,
        "propensity": log.propensity,
    }
    x = log.context.astype(np.float32)
    data = Data(x[None], **{name: values[None] for name, values in fields.items()})
    model = MLP([x.shape[1], 100, log.n_actions], [0])
    recipe = Recipe(IW(), lr=0.01, weight_decay=1e-3, schedule=cosine)
    train(model, data, recipe, epochs=10, batch_size=1024, device="cpu")
    return (
        model.run(torch.tensor(new[None], dtype=torch.float32))[0].argmax(dim=1).numpy()
    )


def race(python, seed):
    problem = synthetic_problem(10, 10, seed=seed)
    log, new = problem.sample(20_000, seed).log, problem.context
    start = time.process_time()
    chosen = neural_policy(log, new)
    runs = {"ours": [{"chosen": chosen, "seconds": time.process_time() - start}]}
    runs |= ask_peer(python, ["obp_neural"], [store(log, new, CACHE)])
    print(f"The best policy is worth {problem.best:.4f}.")
    for name, (run,) in runs.items():
        value = problem.value(np.array(run["chosen"]))
        print(f"{name:10} {run['seconds']:6.2f} s  value {value:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--obp", metavar="PYTHON")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.obp:
        race(args.obp, args.seed)
    for rows in args.rows:
        growth(rows)
