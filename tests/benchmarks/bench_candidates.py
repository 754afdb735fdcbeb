"""CPU time and peak memory on a log with 100,000 actions and 20 candidates a row.

Run as: python tests/benchmarks/bench_candidates.py [ROWS [ACTIONS]]
Memory is the process's peak resident size so far, libraries included.
"""

import resource
import sys
import time

import offpolicy_nb as op
from offpolicy_nb.data.adverts import simulate_adverts
from offpolicy_nb.workflow.diagnose import diagnose


def measured(name, call):
    start, result = time.process_time(), call()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"{name:32}{time.process_time() - start:7.2f} s{megabytes:7.0f} MB")
    return result


def main(n=50_000, k=100_000):
    print(f"{n:,} rows, {k:,} actions; one dense table: {n * k * 8 / 1e9:,.1f} GB")
    measured("imports", lambda: op.learn)
    ads = measured("simulate", lambda: simulate_adverts(n, k))
    log = ads.log
    measured("evaluate, predictions given", lambda: op.evaluate(log, ads.logger, ads.q))
    measured("evaluate, fitting a model", lambda: op.evaluate(log, ads.logger))
    fit = measured("learn", lambda: op.learn(log))
    chosen = measured("predict", lambda: fit.policy.on(log))
    measured("diagnose", lambda: diagnose(log))
    print(f"truth: logger {ads.value(ads.logger):.4f}, learned {ads.value(chosen):.4f}")
    low, high = fit.evaluation.interval
    print(f"reported for {fit.policy.name}: {low:.4f} to {high:.4f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
