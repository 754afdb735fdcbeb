"""CPU time and held-out error of a three-fold reward model at n = 1e5, K = 100.

Run with OMP_NUM_THREADS=1: as it is for ours, or with the argument `obp` under an
interpreter that has Open Bandit Pipeline. Both draw the same log.
"""

import sys
import time

import numpy as np
from scipy.special import expit

N, K = 100_000, 100


def ours(x, a, r):
    from offpolicy_nb import Log
    from offpolicy_nb.evaluation.reward_models import cross_fit_rewards

    return lambda: cross_fit_rewards(Log(x, a, r, 1 / K))


def obp(x, a, r):
    from obp.ope import RegressionModel
    from sklearn.ensemble import HistGradientBoostingClassifier

    model = RegressionModel(HistGradientBoostingClassifier(random_state=0), K)
    return lambda: model.fit_predict(x, a, r, n_folds=3, random_state=0)[:, :, 0]


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, a = rng.normal(size=(N, 20)), rng.integers(K, size=N)
    own = x[:, :5] @ rng.normal(scale=0.5, size=(5, K))
    truth = expit(own + np.sin(2 * x[:, [6]]) + (x[:, [5]] > 0))
    r = (rng.random(N) < truth[np.arange(N), a]).astype(int)
    fit = obp if sys.argv[1:] == ["obp"] else ours
    job = fit(x, a, r)
    start = time.process_time()
    q = job()
    print(
        f"{fit.__name__}: {time.process_time() - start:.1f} CPU s; squared error "
        f"{np.mean((q - truth) ** 2):.4f} against the true means, "
        f"{np.mean((q[np.arange(N), a] - r) ** 2):.4f} against held-out rewards"
    )
