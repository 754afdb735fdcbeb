"""CPU time of `evaluate`, input checks included. Run with OMP_NUM_THREADS=1."""

import time
import tracemalloc
from functools import partial

import numpy as np
from scipy.special import expit

import offpolicy_nb as op
from offpolicy_nb.evaluation.reward_models import cross_fit_rewards


def tables(n, k):
    """Actions, rewards, the logger, a policy and predictions."""
    rng = np.random.default_rng(0)
    mu, pi = rng.dirichlet(np.ones(k), (2, n))
    a = (rng.random((n, 1)) > mu.cumsum(axis=1)).sum(axis=1).clip(max=k - 1)
    q = rng.random((n, k))
    return a, 1.0 * (rng.random(n) < q[np.arange(n), a]), mu, pi, q


def measure(job, repeats):
    """The least CPU seconds of several runs, and the peak megabytes of one."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1] / 1e6
    tracemalloc.stop()
    return min(times), peak


def evaluate(a, r, propensity, policy, q, interval):
    log = op.Log(None, a, r, propensity, actions=range(q.shape[1]))
    return op.evaluate(log, policy, q, interval=interval)


def given_predictions(n, k):
    a, r, mu, pi, q = tables(n, k)
    for logging, propensity in {"logged": mu[np.arange(n), a], "rows": mu}.items():
        for interval in (None, "auto"):
            job = partial(evaluate, a, r, propensity, pi, q, interval)
            seconds, peak = measure(job, 20 if n <= 1000 else 3)
            print(
                f"n={n:<9,} K={k:<5} {logging:6} interval={interval!s:4} "
                f"{1000 * seconds:7.1f} ms {peak:5.0f} MB"
            )


def automatic_model(n, k):
    rng = np.random.default_rng(0)
    x, a = rng.normal(size=(n, 20)), rng.integers(k, size=n)
    shared = (x[:, [5]] > 0) + np.sin(2 * x[:, [6]])
    truth = expit(x[:, :5] @ rng.normal(scale=0.5, size=(5, k)) + shared)
    log = op.Log(x, a, rng.random(n) < truth[np.arange(n), a], 1 / k)
    start = time.process_time()
    q = cross_fit_rewards(log)
    seconds, error = time.process_time() - start, np.mean((q - truth) ** 2)
    print(f"auto model n={n:,} K={k}: {seconds:.1f} s, squared error {error:.4f}")


if __name__ == "__main__":
    for shape in [(1000, 10), (1_000_000, 10), (100_000, 1000)]:
        given_predictions(*shape)
    for k in (10, 100):
        automatic_model(100_000, k)
