"""SWITCH, its comparators and the UCI study."""

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.datasets import load_wine
from sklearn.linear_model import LogisticRegression

import offpolicy_nb as op
from offpolicy_nb.evaluation.comparators import magic, shrunk_dr
from offpolicy_nb.evaluation.estimators import Rows
from offpolicy_nb.evaluation.switch import (
    EDGES,
    SwitchProfile,
    model_part,
    pair_weights,
    switch_dr_terms,
    switch_terms,
)
from offpolicy_nb.experiments import uci


def tables(n=300, k=4):
    """Rows, and (π, μ, q) with zeros in both policies."""
    rng = np.random.default_rng(0)
    pi, mu = rng.dirichlet(np.full(k, 0.4), (2, n))
    pi[::3, 0], mu[::5, 1], mu[::6, 0] = 0, 0, 0
    pi, mu = (p / p.sum(axis=1, keepdims=True) for p in (pi, mu))
    q, at = rng.random((n, k)), (np.arange(n), rng.multinomial(1, mu).argmax(axis=1))
    rows = Rows(pi[at] / mu[at], rng.random(n), q[at], (pi * q).sum(axis=1))
    return rows, (pi, mu, q)


def part(s, rows):
    return Rows(s.w[rows], s.r[rows], s.q[rows], s.d[rows])


def test_pair_weights_where_a_probability_is_zero():
    w = pair_weights(np.array([0, 0, 0.5, 0.5]), np.array([0, 0.5, 0, 0.25]))
    assert w.tolist() == [0, 0, np.inf, 2]


@pytest.mark.parametrize("given", [0, 2, 3])
def test_weighted_curves_match_the_formulas(given):
    s, (pi, mu, q) = tables()
    c = np.random.default_rng(1).uniform(0.5, 10, len(pi))
    profile = SwitchProfile.of(s, *(pi, mu, q)[:given], weight=c)
    for tau, value, variance, share in zip(*profile.curves(), strict=True):
        y = switch_dr_terms(s, tau).term
        if given == 3:
            y = switch_terms(s, tau, model_part(pi, mu, q, tau)).term
        lost = model_part(pi, mu, 1, tau) if given else 1 - s.trimmed(tau).w
        assert value == pytest.approx(np.average(y, weights=c))
        assert variance == pytest.approx(np.sum((c * (y - value) / c.sum()) ** 2))
        assert share == pytest.approx(max(np.average(lost, weights=c), 0))


@pytest.mark.parametrize("given", [0, 2, 3])
def test_profiles_of_chunks_add_up(given):
    s, full = tables(50_000)
    first, second = (
        SwitchProfile.of(part(s, rows), *(z[rows] for z in full[:given]))
        for rows in (slice(7), slice(7, None))
    )
    whole = SwitchProfile.of(s, *full[:given])
    assert (first + second).best(1) == pytest.approx(whole.best(1))


def test_a_weight_on_an_edge_is_kept_and_the_next_float_is_not():
    w = np.array([-0.0, 10, np.nextafter(10, 11)])
    tau, value, *_ = SwitchProfile.of(Rows(w, np.ones(3), 0 * w, 0 * w)).curves()
    assert tau.tolist() == [0, 10, 12] and value == pytest.approx([0, 10 / 3, 20 / 3])
    assert EDGES[-1] == np.inf


def test_unsupported_actions_stay_with_the_model():
    s, full = tables()
    assert SwitchProfile.of(s, *full).best(1e9)[0] < np.inf


@pytest.mark.parametrize(("shift", "scale"), [(1e7, 1), (-3, 1e-6), (0, 1e9)])
def test_switch_dr_follows_a_change_of_units(shift, scale):
    s, (pi, mu, _) = tables()
    moved = Rows(s.w, *(shift + scale * z for z in (s.r, s.q, s.d)))
    tau, value = SwitchProfile.of(s, pi, mu).best(1)
    found, estimate = SwitchProfile.of(moved, pi, mu).best(scale)
    assert found == tau and (estimate - shift) / scale == pytest.approx(value)


def test_switch_terms_accept_tensors():
    s, full = tables()
    modelled = model_part(*full, 3)
    tensors = Rows(*map(torch.tensor, (s.w, s.r, s.q, s.d)))
    found = switch_terms(tensors, 3, torch.tensor(modelled)).estimate()
    assert found.item() == pytest.approx(switch_terms(s, 3, modelled).estimate())


@pytest.mark.parametrize(
    "tuned", [magic, shrunk_dr, lambda s: SwitchProfile.of(s).best(1)[1]]
)
@pytest.mark.parametrize("w", [[0.0], [2.0], [0.0, 0.0], [1.0, 1.0, 50.0]])
def test_nothing_to_correct_gives_the_model(tuned, w):
    flat = np.full(len(w), 0.3)
    assert tuned(Rows(np.array(w), flat, flat, flat)) == pytest.approx(0.3)


@pytest.fixture(scope="module")
def wine():
    return uci.contest(*load_wine(return_X_y=True), noisy=True)


def test_each_half_is_predicted_by_a_fit_to_the_other(wine):
    problem, rng = wine[0], np.random.default_rng(0)
    *_, (rows, a, r, logits) = uci.modelled_logs(problem, 400, 3, rng)
    x = np.c_[problem.context[rows], np.full(400, 3)]
    train = (a == 1) & (np.arange(400) < 200)
    exact = LogisticRegression(fit_intercept=False, tol=1e-8).fit(x[train], r[train])
    expected = exact.predict_proba(x[200:])[:, 1]
    assert expit(logits[200:, 1]) == pytest.approx(expected, abs=2e-3)


def test_the_study_scores_the_headline_of_evaluate(wine):
    problem, chosen = wine
    log = problem.sample().log
    q = np.random.default_rng(0).random(problem.q.shape)
    d, mu = (z[np.arange(len(log)), chosen] for z in (q, problem.logger))
    s = Rows((log.action_index == chosen) / mu, log.reward, d, d)
    found, _ = uci.contestants(s, mu)
    ev = op.evaluate(log, chosen, q, interval=None)
    assert found["clipped DR"] == pytest.approx(ev.value)
    for name in ("IPS", "DM", "DR"):
        assert found[name] == pytest.approx(ev.estimates[name.lower()])


@pytest.mark.parametrize(
    "bad", [{"rewards": ("nosy",)}, {"sizes": (1,)}, {"repeats": 1}]
)
def test_bad_settings_are_refused(bad):
    with pytest.raises(op.LogError, match=next(iter(bad))):
        uci.Settings(**bad)
