"""Reading large tables, beside `pandas.read_csv`. Each reading has a fresh process."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

MEASURE = """
import gc, json, re, sys, time
from pathlib import Path
import pandas
from handgrad.datamodules.table import load
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.tables import parsing
from handgrad.inputs.tables.reading import Expected, read_table

def read(path):
    table = read_table(path, FileFormat(), Expected("label", labels=["label"]))
    return [c.labels if c.kind == "text" else c.quantities for c in table.columns]

def memory(field):  # in megabytes; only Linux reports it
    status = Path("/proc/self/status")
    found = status.exists() and re.search(field + r":\\s*(\\d+)", status.read_text())
    return int(found[1]) / 1000 if found else 0

work = {"pandas": pandas.read_csv, "read": read, "prepare": lambda path: load(path, "label")}
gc.freeze()  # or the work might pay for a garbage collection of torch's objects
before, started = memory("VmRSS"), time.perf_counter()
work[sys.argv[1]](sys.argv[2])
print(json.dumps([time.perf_counter() - started, memory("VmHWM") - before]))
"""
WAYS = ("pandas", "read", "prepare")


def _tables(scale: float) -> Iterator[tuple[str, pd.DataFrame]]:
    """Three tables with their names. At scale 1, each makes a file of about 100 MB."""
    random = np.random.default_rng(0)

    def numbers(rows: int, columns: int) -> pd.DataFrame:
        frame = pd.DataFrame(random.normal(size=(rows, columns)).round(4)).add_prefix("x")
        return frame.assign(label=random.choice(["yes", "no"], rows))

    yield "12 columns of numbers", numbers(int(1_080_000 * scale), 12)
    rows = int(1_300_000 * scale)
    mixed = numbers(rows, 5)
    mixed.loc[::50, "x0"] = np.nan
    mixed["count"] = random.integers(1000, size=rows)
    mixed["city"] = random.choice([f"Town {n}, North" for n in range(40)], rows)
    mixed["day"] = random.choice(pd.date_range("2015", "2024").strftime("%Y-%m-%d"), rows)
    yield "numbers, labels, dates and gaps", mixed
    yield "19,000 columns", numbers(max(20, int(720 * scale)), 19_000)


def time_tables(rounds: int, scale: float) -> Iterator[dict[str, Any]]:
    """For each table and each way to read it, the median seconds and the megabytes added.

    The way called `prepare` also splits the rows, and fits and applies the scaling.
    """
    with TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for name, frame in _tables(scale):
            frame.to_csv(path, index=False)
            measured: dict[str, list[list[float]]] = {way: [] for way in WAYS}
            for _ in range(rounds):
                for way in WAYS:
                    output = subprocess.check_output([sys.executable, "-c", MEASURE, way, path])
                    measured[way].append(json.loads(output))
            result = {"table": name, "file MB": path.stat().st_size / 1e6}
            for way, pairs in measured.items():
                result[f"{way} s"] = median(seconds for seconds, _ in pairs)
                result[f"{way} MB"] = median(megabytes for _, megabytes in pairs)
            yield result
