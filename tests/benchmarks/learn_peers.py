"""The peers' side of bench_learn.py. Runs in a peer's own environment.

python learn_peers.py LEARNER,LEARNER FILE.npz ..., where each file holds a log and the
contexts to decide on. Decisions and CPU time go to FILE.npz.LEARNER.json. Features are
standardised, and every learner has its library's default settings.
"""

import json
import sys
import time
import warnings

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler


def econml_forest():
    from econml.policy import DRPolicyForest

    def run(x, a, r, p, k, new):
        # EconML refuses an action with fewer rows than folds.
        kept = np.bincount(a)[a] >= 2
        forest = DRPolicyForest(n_jobs=1, random_state=0)
        forest.fit(r[kept], a[kept], X=x[kept])
        return np.unique(a[kept])[forest.predict(new)]

    return run


def vowpal_wabbit():
    from vowpalwabbit import Workspace

    def features(row):
        return "| " + " ".join(f"f{j}:{value:g}" for j, value in enumerate(row))

    def run(x, a, r, p, k, new):
        model = Workspace(f"--cb {k} --quiet")
        for row, action, reward, chance in zip(x, a, r, p, strict=True):
            model.learn(f"{action + 1}:{-reward}:{chance} {features(row)}")
        return np.array([model.predict(features(row)) - 1 for row in new])

    return run


def obp_learner(name, **settings):
    import obp.policy

    def run(x, a, r, p, k, new):
        width = {"dim_context": x.shape[1]} if name == "NNPolicyLearner" else {}
        learner = getattr(obp.policy, name)(n_actions=k, **width, **settings)
        learner.fit(x, a, r, p)
        return learner.predict(new)[..., 0].argmax(axis=1)

    return run


LEARNERS = {
    "econml_forest": econml_forest,
    "vowpal_wabbit": vowpal_wabbit,
    "obp_logistic": lambda: obp_learner(
        "IPWLearner", base_classifier=LogisticRegression(max_iter=1000)
    ),
    "obp_forest": lambda: obp_learner(
        "IPWLearner", base_classifier=RandomForestClassifier(random_state=0)
    ),
    "obp_boosted": lambda: obp_learner(
        "QLearner", base_model=HistGradientBoostingRegressor(random_state=0)
    ),
    "obp_neural": lambda: obp_learner(
        "NNPolicyLearner", off_policy_objective="ipw", random_state=0
    ),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    learners = {name: LEARNERS[name]() for name in sys.argv[1].split(",")}
    for path in sys.argv[2:]:
        log = np.load(path)
        scale = StandardScaler().fit(log["x"]).transform
        given = scale(log["x"]), log["a"], log["r"], log["p"], int(log["k"])
        for name, run in learners.items():
            start = time.process_time()
            chosen = run(*given, scale(log["new"]))
            seconds = time.process_time() - start
            result = {"seconds": seconds, "chosen": chosen.tolist()}
            with open(f"{path}.{name}.json", "w") as file:
                json.dump(result, file)
