"""Coverage and false claims of `learn`, on simulated logs whose truth is known.

    python tests/benchmarks/bench_learn_honesty.py [--logs N] [--rows N] [--seed N]

Logs have 2, 3 or 5 actions and a uniform or skewed logger. In the "null" ones the
context moves the reward but the action does not. "Confounded" ones have a logger that
follows an unrecorded coin, which also moves the reward. A claim is a lift interval
above zero, against the logger or against the best constant.
"""

import argparse

import pandas as pd

import offpolicy_nb as op
from offpolicy_nb.core.problems import synthetic_problem
from offpolicy_nb.learning.confounding import confound


def trial(kind, refit, rows, seed):
    k, skew = [2, 3, 5][seed % 3], seed % 2 / 2
    effect = 0 if kind == "null" else 0.7
    problem = synthetic_problem(k, 4, effect=effect, skew=skew, seed=seed)
    if kind == "confounded":
        problem = confound(problem, nats=0.1)
    fit = op.learn(problem.sample(rows, seed).log, seed, refit=refit)
    low, high = fit.evaluation.interval
    return {
        "kind": kind,
        "refit": refit,
        "covered": low <= problem.value(fit.policy) <= high,
        "width": high - low,
        "claims over logger": fit.evaluation.verdict == "better",
        "claims over constant": fit.lift_over_constant_interval[0] > 0,
        "personalised": fit.personalised,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--logs", type=int, default=40, help="of each kind")
    parser.add_argument("--rows", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    trials = []
    for i in range(args.logs):
        trials += [
            trial(kind, refit, args.rows, args.seed + i)
            for kind in ("null", "signal", "confounded")
            for refit in (False, True)
        ]
        if i % 4 == 3 or i == args.logs - 1:
            table = pd.DataFrame(trials).groupby(["refit", "kind"]).mean().round(3)
            print(f"After {i + 1} logs of each kind\n{table.to_string()}", flush=True)


if __name__ == "__main__":
    main()
