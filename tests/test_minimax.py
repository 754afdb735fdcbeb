"""The minimax and efficiency bounds, against exact sums and on degenerate classes."""

from itertools import product

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.stats import norm

import offpolicy_nb as op
from offpolicy_nb.evaluation.efficiency import hahn_bound, repeat_bounds
from offpolicy_nb.evaluation.minimax import (
    minimax_bounds,
    noisy_worlds,
    problem_class,
    rough_worlds,
)

MU, PI = np.array([0.9, 0.1]), np.array([0.2, 0.8])


@pytest.mark.parametrize("n", [1, 10, 1000, 10**9])
@pytest.mark.parametrize("build", [noisy_worlds, rough_worlds])
def test_hard_worlds_belong_to_the_class_and_differ_by_their_gap(build, n):
    rng = np.random.default_rng(n)
    mu, pi = rng.dirichlet(np.ones(4), size=(2, 3))
    c = problem_class(mu, pi, *rng.random((2, 3, 4)))
    pair = build(c, n)
    assert np.all((pair.low >= 0) & (pair.low <= pair.high) & (pair.high <= c.r_max))
    assert pair.gap == pytest.approx((pi * (pair.high - pair.low)).sum() / 3)
    assert 0 < pair.bound(n) <= minimax_bounds(c, n)[0] < minimax_bounds(c, n)[1]


def test_affinities_match_their_definition():
    c = problem_class(MU, PI, 0.5)
    noisy, rough = noisy_worlds(c, 20), rough_worlds(c, 20)
    normal = [
        quad(lambda r, m=m: (norm.pdf(r, 0, 0.5) * norm.pdf(r, m, 0.5)) ** 0.5, -9, 9)
        for m in noisy.high[0]
    ]
    p, q = rough.low[0], rough.high[0]
    assert noisy.affinity == pytest.approx(MU @ np.array(normal)[:, 0])
    assert rough.affinity == pytest.approx(
        MU @ (np.sqrt(p * q) + np.sqrt((1 - p) * (1 - q)))
    )


def test_bounds_scale_with_the_square_of_the_rewards():
    one, ten = (minimax_bounds(problem_class(MU, PI, s / 2, s), 50) for s in (1, 10))
    assert ten == pytest.approx(100 * np.array(one))


def test_degenerate_classes():
    assert minimax_bounds(problem_class(MU, PI, 0, 0), 10) == (0, 0)
    unused = problem_class([*MU, 0], [*PI, 0], 0.5)
    assert minimax_bounds(unused, 99) == minimax_bounds(problem_class(MU, PI, 0.5), 99)
    assert hahn_bound(unused, np.ones((1, 3))) == pytest.approx(unused.noise_term)


def test_the_lookup_table_ceiling_equals_a_sum_over_every_log():
    chance, stake, exact = np.tile(MU / 2, 2), np.tile(PI / 4, 2), 0
    for log in product(range(4), repeat=3):
        exact += chance[list(log)].prod() * np.delete(stake, log).sum() ** 2
    floor, ceiling = repeat_bounds(problem_class(MU, PI, 0), 3, contexts=2)
    assert 0 < floor < ceiling == pytest.approx(exact)


@pytest.mark.parametrize(
    ("mu", "sigma", "n", "message"),
    [
        ([1, 0], 1, 10, "positive wherever pi"),
        ([0.5, 0.6], 1, 10, "sum to 1"),
        ([0.5, 0.25, 0.25], 1, 10, "share a shape"),
        (MU, -1, 10, "sigma must be finite"),
        (MU, [1, 2, 3], 10, "sigma must be a number"),
        (MU, 1, 0, "at least 1"),
    ],
)
def test_bad_input_names_its_cause(mu, sigma, n, message):
    with pytest.raises(op.LogError, match=message):
        minimax_bounds(problem_class(mu, PI, sigma), n)
