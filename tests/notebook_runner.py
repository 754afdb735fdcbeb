"""Run a notebook in a fresh process that has the slow imports already loaded."""

import multiprocessing
import sys

PRELOADED = [
    "nbdev.test",
    "matplotlib.figure",
    "pandas",
    "pytest",
    "scipy.stats",
    "sklearn.ensemble",
    "sklearn.linear_model",
    "torch",
]


def _run(notebook):
    from nbdev.test import test_nb

    passed, _ = test_nb(notebook, do_print=True)
    sys.exit(0 if passed else 1)


def passes(notebook):
    if "forkserver" in multiprocessing.get_all_start_methods():
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(PRELOADED)
    else:
        context = multiprocessing.get_context("spawn")
    process = context.Process(target=_run, args=(notebook,))
    process.start()
    process.join()
    return process.exitcode == 0
