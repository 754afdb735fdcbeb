from itertools import product

import numpy as np
import pytest

from offpolicy_nb import LogError
from offpolicy_nb.core.problems import Truth
from offpolicy_nb.learning.regret import certified_regret, regret_bound, regret_terms

PAIR = Truth(None, np.array([[0.0, 1.0]]), np.array([[0.25, 0.75]]), [0, 1])


@pytest.mark.parametrize("seed", range(20))
def test_terms_match_a_search_over_every_policy(seed):
    rng = np.random.default_rng(seed)
    mu, (true, q) = rng.dirichlet(np.ones(3), size=3), rng.normal(size=(2, 3, 3))
    tau, rows = rng.uniform(0, 1 / 3), np.arange(3)
    allowed = [p for p in product(range(3), repeat=3) if (mu[rows, p] >= tau).all()]
    ours = max(allowed, key=lambda p: q[rows, p].sum())
    terms = regret_terms(Truth(None, true, mu, [0, 1, 2]), q, tau)
    regret = max(true[rows, p].mean() for p in allowed) - true[rows, ours].mean()
    worst = max(((q - true)[rows, p] ** 2).mean() for p in allowed)
    assert (terms.regret, terms.worst_error) == pytest.approx((regret, worst))
    assert terms.regret <= regret_bound(terms.error, tau)


def test_an_action_exactly_at_the_threshold_is_allowed():
    q = np.array([[2.0, 1.0]])
    assert regret_terms(PAIR, q, 0.25).regret == 1
    assert regret_terms(PAIR, q, 0.26).regret == 0
    assert regret_terms(PAIR, q).error == 0.25 * 2**2


def test_the_two_constants_and_no_overlap():
    assert regret_bound(0.25, 0.5) == 1
    assert regret_bound(0.25, 0.25, sharp=False) == 2
    assert regret_bound(0.0, 0.0) == np.inf


def test_the_certificate_follows_hoeffding_and_the_units_of_reward():
    options = {"n_models": 2, "delta": 2 * np.exp(-2)}  # so that beta = 1 / root n
    assert certified_regret(0.2, 100, 0.5, noise=0.05, **options) == pytest.approx(1)
    scaled = certified_regret(20, 100, 0.5, span=10, noise=5, **options)
    assert scaled == pytest.approx(10)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: regret_terms(PAIR, PAIR.q, 0.8), "row 0"),
        (lambda: regret_terms(PAIR, PAIR.q, 10), "probability"),
        (lambda: regret_terms(PAIR, np.array([[np.nan, 1]])), "finite"),
        (lambda: regret_terms(PAIR, np.ones((1, 3))), "shape"),
        (lambda: regret_bound(np.nan, 0.5), "error"),
        (lambda: regret_bound(1, -0.1), "tau"),
        (lambda: certified_regret(0.1, 0, 0.5), "at least 1"),
        (lambda: certified_regret(4.0, 10, 0.5), "span"),
    ],
)
def test_bad_input_names_its_cause(call, cause):
    with pytest.raises(LogError, match=cause):
        call()
