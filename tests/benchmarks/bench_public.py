"""Every public function and command, and how its time and memory grow.

    python tests/benchmarks/bench_public.py [--rows 5000] [--only functions|commands]

Functions run on a small log, then at ten times its rows, actions and features. Each
shape runs in its own process, whose peak memory is given beyond the imports. Commands
are timed whole, by the clock, beside Python merely importing what they need.
"""

import argparse
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pandas as pd

import offpolicy_nb as op
from offpolicy_nb.core.problems import synthetic_problem

COLUMNS = {"action": "action", "reward": "reward", "propensity": "p"}


def write_log(path, n, k, d):
    log = synthetic_problem(k, d, seed=n + k + d).sample(n).log
    table = pd.DataFrame(log.context.round(4)).add_prefix("x")
    table.assign(action=log.action, reward=log.reward, p=log.propensity).to_csv(
        path, index=False
    )


def peak_mb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def functions(folder, warm_up=True):
    if warm_up:
        functions(folder.parent / "warm", False)
    row, before = {}, peak_mb()

    def timed(name, call, *args, **options):
        start = time.perf_counter()
        result = call(*args, **options)
        row[name] = time.perf_counter() - start
        return result

    timed("pandas.read_csv", pd.read_csv, folder / "log.csv")
    log = timed("read_log", op.read_log, folder / "log.csv", **COLUMNS, exclude=[])
    timed("Log", op.Log, log.context, log.action, log.reward, log.propensity)
    timed("evaluate", op.evaluate, log, 0)
    timed("ate", op.ate, log, 1, 0)
    timed("diagnose", op.diagnose, log)
    fit = timed("learn", op.learn, log)
    timed("predict", fit.policy.predict, log.context)
    timed("save", fit.policy.save, folder / "policy")
    timed("load_policy", op.load_policy, folder / "policy")
    return row | {"peak MB": peak_mb() - before}


def commands(folder):
    offpolicy = str(Path(sys.executable).with_name("offpolicy"))
    log = "log.csv --action action --reward reward --propensity p --exclude ''"
    lines = {
        "import pandas, duckdb": f"{sys.executable} -c 'import pandas, duckdb'",
        "import torch, sklearn": f"{sys.executable} -c 'import torch, sklearn.tree'",
        "--help": f"{offpolicy} --help",
        "reproduce (the list)": f"{offpolicy} reproduce",
        "demo": f"{offpolicy} demo",
        "evaluate": f"{offpolicy} evaluate {log} --policy 0",
        "diagnose": f"{offpolicy} diagnose {log}",
        "learn --report": f"{offpolicy} learn {log} --out policy --report report.html",
        "apply": f"{offpolicy} apply policy log.csv --out decisions.csv",
    }
    row = {}
    for name, line in lines.items():
        start = time.perf_counter()
        subprocess.run(shlex.split(line), cwd=folder, check=True, capture_output=True)
        row[name] = time.perf_counter() - start
    return row


def main(rows, only):
    shapes = [(rows, 4, 8), (10 * rows, 4, 8), (rows, 40, 8), (rows, 4, 80)]
    with tempfile.TemporaryDirectory() as root:
        folders = {shape: Path(root, "x".join(map(str, shape))) for shape in shapes}
        for shape, folder in (folders | {(300, 3, 3): Path(root, "warm")}).items():
            folder.mkdir()
            write_log(folder / "log.csv", *shape)
        for job, chosen in ((functions, shapes), (commands, shapes[:2])):
            if only in (None, job.__name__):
                with ProcessPoolExecutor(
                    1, get_context("spawn"), max_tasks_per_child=1
                ) as pool:
                    table = {
                        folders[s].name: pool.submit(job, folders[s]).result()
                        for s in chosen
                    }
                print(f"\n{job.__name__}: seconds, by rows x actions x features")
                print(pd.DataFrame(table).to_string(float_format="{:.3f}".format))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--only", choices=["functions", "commands"])
    main(**vars(parser.parse_args()))
