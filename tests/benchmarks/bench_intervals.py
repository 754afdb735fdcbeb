"""Coverage, width and speed of the default 95% intervals, on problems with known truth.

python tests/benchmarks/bench_intervals.py [--repeats N] [--seed S] [--only TEXT]

With --evaluate, each log goes through `op.evaluate`, which cross-fits its own model on
noisy features. Where the setting's model is wrong or absent, the features are useless.
"""

import argparse
import time
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

import offpolicy_nb as op
from offpolicy_nb.evaluation.intervals import Target, lift_interval, value_interval
from offpolicy_nb.evaluation.reward_models import cross_fit_rewards

CONTEXTS = 2000


@dataclass
class Setting:
    """A population of contexts, and how a log is drawn from it."""

    n: int = 1000
    actions: int = 5
    sharpness: float = 0.0  # of the logger; 0 is uniform, large gives heavy tails
    signal: float = 1.0  # spread of the true logits
    rate: float | None = None  # mean reward, for rare clicks and purchases
    model: str = "good"  # or "wrong", "none"
    rewards: str = "binary"  # or "smooth", "revenue"
    blend: float = 1.0  # the target's share in a mixture with the logger
    missing: bool = False  # the logger never takes action 0
    known: bool = True  # whether the logger's whole rows are known
    unit_size: int = 1  # mean number of rows that share a context and their luck
    keep: float = 1.0  # share of non-clicks kept


SETTINGS = {
    "uniform": Setting(),
    "no model": Setting(model="none"),
    "sharp model": Setting(signal=6),
    "wrong model": Setting(model="wrong", signal=2),
    "smooth rewards": Setting(rewards="smooth"),
    "near the logger": Setting(blend=0.02),
    "mild tails": Setting(sharpness=0.5),
    "heavy tails": Setting(sharpness=2),
    "very heavy, wrong": Setting(sharpness=4, model="wrong"),
    "heavy, W unknown": Setting(sharpness=2, known=False),
    "light, W unknown": Setting(known=False),
    "missing support": Setting(missing=True),
    "missing, unknown": Setting(missing=True, known=False, model="wrong"),
    "clicks 1e3": Setting(rate=0.005),
    "clicks 3e3": Setting(rate=0.005, n=3000),
    "clicks 1e4": Setting(rate=0.005, n=10_000),
    "clicks, 2 actions": Setting(rate=0.005, actions=2),
    "clicks, heavy": Setting(rate=0.005, n=5000, sharpness=2),
    "n = 10": Setting(n=10),
    "n = 30": Setting(n=30, actions=2),
    "n = 100": Setting(n=100),
    "n = 30, smooth": Setting(n=30, actions=2, rewards="smooth"),
    "few matches": Setting(n=100, actions=50),
    "200 units": Setting(unit_size=5),
    "20 units": Setting(n=400, unit_size=20),
    "units, clicks": Setting(n=4000, unit_size=5, rate=0.005, actions=2),
    "sub-sampled": Setting(n=20_000, rate=0.01, keep=0.1),
    "revenue": Setting(n=5000, actions=2, rate=0.01, rewards="revenue"),
}


class Population:
    """The true mean rewards, logger, two policies and model of a setting."""

    def __init__(self, setting, rng):
        self.s = s = setting
        logits, taste, noise = rng.normal(size=(3, CONTEXTS, s.actions))
        self.mean = expit(s.signal * logits)
        self.q = (
            1 - self.mean
            if s.model == "wrong"
            else expit(s.signal * (logits + 0.2 * noise))
        )
        useless = rng.spawn(1)[0].normal(size=noise.shape)
        self.features = (logits + 0.2 * noise if s.model == "good" else useless)[:, :5]
        if s.rate:
            self.mean, self.q = (m * s.rate / m.mean() for m in (self.mean, self.q))
        self.mu = softmax(s.sharpness * taste, axis=1)
        if s.missing:
            self.mu[:, 0] = 0
            self.mu /= self.mu.sum(1, keepdims=True)
        greedy = np.eye(s.actions)[(logits + noise).argmax(1)]
        self.pi = s.blend * greedy + (1 - s.blend) * self.mu
        self.constant = np.eye(s.actions)[np.ones(CONTEXTS, int)]
        v, logger, constant = (
            (p * self.mean).sum(1).mean() for p in (self.pi, self.mu, self.constant)
        )
        self.truths = np.array([v, v - logger, v - constant])

    def target(self, policy, x, a):
        taken = self.mu > 0
        w = policy / np.where(taken, self.mu, np.inf)
        if not self.s.known:
            return Target(w[x, a], (policy * self.q).sum(1)[x])
        d, missing = (policy * self.q * taken).sum(1), (policy * ~taken).sum(1)
        return Target(w[x, a], d[x], w.max(), w[taken].min(), missing[x])

    def rows(self, rng):
        """One log: contexts, actions, rewards and interval options."""
        s, units = self.s, self.s.n // self.s.unit_size
        unit = np.arange(units) if s.unit_size == 1 else rng.integers(units, size=s.n)
        x, luck = rng.integers(CONTEXTS, size=units)[unit], rng.random(units)[unit]
        a = (rng.random((s.n, 1)) > self.mu.cumsum(1)[x, :-1]).sum(1)
        mean = self.mean[x, a]
        r = (luck < mean).astype(float)
        options = {
            "reward_range": (0.0, 1.0),
            "unit": unit if s.unit_size > 1 else None,
        }
        if s.rewards == "smooth":
            r = rng.beta(20 * mean, 20 * (1 - mean))
        if s.rewards == "revenue":
            r, options = r * rng.lognormal(-2, 2, s.n), {}
        if s.keep < 1:
            kept = (r > 0) | (rng.random(s.n) < s.keep)
            x, a, r = x[kept], a[kept], r[kept]
            options["weight"] = np.where(r > 0, 1, 1 / s.keep)
        return x, a, r, options

    def draw(self, rng):
        """One log: the two targets, rewards, predictions and interval options."""
        x, a, r, options = self.rows(rng)
        q = None if self.s.model == "none" else self.q[x, a]
        return (
            self.target(self.pi, x, a),
            self.target(self.constant, x, a),
            r,
            q,
            options,
        )


def normal_interval(y, weight=None, unit=None, reward_range=None):
    """The usual interval around a mean, with weights and units allowed for."""
    weight = np.ones(len(y)) if weight is None else weight
    mean = np.average(y, weights=weight)
    error = weight * (y - mean) / weight.sum()
    half = 1.96 * np.linalg.norm(error if unit is None else np.bincount(unit, error))
    return mean - half, mean + half


def both_methods(target, constant, r, q, options):
    """(method, quantity, end) for ours and normal DR: value and the two lifts."""
    y, y0 = (t.w * r if q is None else t.d + t.w * (r - q) for t in (target, constant))
    ours = [value_interval(target, r, q, **options)]
    ours += [lift_interval(target, b, r, q, **options) for b in (None, constant)]
    return ours, [normal_interval(z, **options) for z in (y, y - r, y - y0)]


def through_evaluate(world, rng):
    """`both_methods` by way of `op.evaluate`, with one cross-fitted model for both."""
    x, a, r, options = world.rows(rng)
    mu, i = world.mu[x], np.arange(len(a))
    # The jitter stops a uniform logger's whole rows from being inferred.
    propensity = mu if world.s.known else mu[i, a] * (1 - 1e-8 * rng.random(len(a)))
    log = op.Log(world.features[x], a, r, propensity, range(mu.shape[1]), **options)
    q, policies = cross_fit_rewards(log), (world.pi[x], world.constant[x])
    ev, paired = (op.evaluate(log, policies[0], q, "dr", baseline=b) for b in (None, 1))
    y, y0 = ((p * q).sum(1) + p[i, a] / mu[i, a] * (r - q[i, a]) for p in policies)
    ours = [ev.interval, ev.lift_interval, paired.lift_interval]
    return ours, [normal_interval(z, **options) for z in (y, y - r, y - y0)]


def directly(world, rng):
    return both_methods(*world.draw(rng))


def study(setting, repeats, seed=0, method=directly):
    """Coverage and median width, each as (method, quantity)."""
    rng = np.random.default_rng(seed)
    world = Population(setting, rng)
    ends = np.array([method(world, rng) for _ in range(repeats)])
    low, high = ends[..., 0], ends[..., 1]
    covered = (low <= world.truths) & (world.truths <= high)
    return covered.mean(0), np.median(high - low, axis=0)


def speed(n, repeats):
    """CPU milliseconds for the value and the two lifts, on mildly uneven weights."""
    rng = np.random.default_rng(0)
    target, constant, r, q, options = Population(Setting(n, sharpness=0.5), rng).draw(
        rng
    )
    calls = {
        "value": lambda: value_interval(target, r, q, **options),
        "lift": lambda: lift_interval(target, None, r, q, **options),
        "lift over a policy": lambda: lift_interval(target, constant, r, q, **options),
    }
    for name, call in calls.items():
        start = time.process_time()
        for _ in range(repeats):
            call()
        yield f"{name} {(time.process_time() - start) / repeats * 1e3:.2f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="settings whose name contains this")
    parser.add_argument("--evaluate", action="store_true", help="test the whole call")
    args = parser.parse_args()
    method = through_evaluate if args.evaluate else directly
    print("Each cell: our coverage (normal DR's), and our median width over its width")
    print(f"{'':20}{'value':24}{'lift over logger':24}lift over a constant")
    for name, setting in SETTINGS.items():
        if args.only in name:
            cover, width = study(setting, args.repeats, args.seed, method)
            ratios = width[0] / np.maximum(width[1], 1e-12)
            cells = [
                f"{a:.3f} ({b:.3f}) {c:.3g}x"
                for a, b, c in zip(*cover, ratios, strict=True)
            ]
            print(f"{name:20}" + "".join(f"{cell:24}" for cell in cells), flush=True)
    for n, repeats in [(1000, 300), (1_000_000, 3)]:
        print(f"n = {n:,}:", ", ".join(speed(n, repeats)))


if __name__ == "__main__":
    main()
