"""Time reading and encoding a table beside pandas and scikit-learn.

Run: python tests/benchmarks/bench_tables.py [rows]. Times are CPU seconds.
"""

import csv
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from offpolicy_nb import read_log
from offpolicy_nb.data.features import Encoder

NUMBERS, WORDS = [f"x{i}" for i in range(8)], ["city", "channel"]


def make_table(n):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(size=(n, 8)).round(4), columns=NUMBERS)
    table.loc[rng.random(n) < 0.05, "x0"] = np.nan
    table["city"] = rng.choice([f"city {i}" for i in range(20)], n)
    table["channel"] = rng.choice(["web", "phone", "shop"], n)
    table["arm"] = rng.choice(["Email", "SMS", "Call"], n)
    table["visit"] = rng.integers(2, size=n)
    return table


def seconds(job):
    """The least CPU time of three runs."""
    times = []
    for _ in range(3):
        start = time.process_time()
        job()
        times.append(time.process_time() - start)
    return min(times)


def main(n):
    table = make_table(n)
    context, array = table[NUMBERS + WORDS], table[NUMBERS[1:]].to_numpy().copy("C")
    peer = make_column_transformer(
        (make_pipeline(SimpleImputer(add_indicator=True), StandardScaler()), NUMBERS),
        (OneHotEncoder(sparse_output=False, dtype=np.float32), WORDS),
    )
    roles = {"action": "arm", "reward": "visit", "propensity": 1 / 3, "exclude": []}
    with tempfile.TemporaryDirectory() as folder:
        text, parquet = Path(folder, "log.csv"), Path(folder, "log.parquet")
        table.to_csv(text, index=False)
        table.to_parquet(parquet)
        quoted = Path(folder, "quoted.csv")
        table.to_csv(quoted, index=False, quoting=csv.QUOTE_NONNUMERIC)
        jobs = {
            "read_log, CSV": lambda: read_log(text, **roles),
            "  pandas.read_csv, unchecked": lambda: pd.read_csv(text),
            "read_log, CSV with quotes": lambda: read_log(quoted, **roles),
            "  pandas.read_csv, the same": lambda: pd.read_csv(quoted),
            "read_log, Parquet": lambda: read_log(parquet, **roles),
            "  pandas.read_parquet, unchecked": lambda: pd.read_parquet(parquet),
            "Encoder, table": lambda: Encoder.fit(context).transform(context),
            "  ColumnTransformer": lambda: peer.fit_transform(context),
            "Encoder, array": lambda: Encoder.fit(array).transform(array),
            "  StandardScaler": lambda: StandardScaler().fit_transform(array),
        }
        for name, job in jobs.items():
            print(f"{name:34}{seconds(job):6.2f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000)
