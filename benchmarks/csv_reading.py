"""Compares reading a 100 MB CSV file with regdsl and with polars: elapsed time, CPU time and peak memory.

Each measurement runs in a new process. Memory is the peak resident size above that after the imports. It includes the
pages of the file, which both readers map into memory, so "heap" subtracts the file's size.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl

from regdsl.io import delimited  # noqa: F401  (imported before the measurement)
from regdsl.io.tables import read_table

MEGABYTE = 1e6
# By name: the row count, and the counts of numeric and of text columns.
SHAPES = {"numbers": (530_000, 20, 0), "numbers and text": (630_000, 10, 8), "wide": (2_100, 5_000, 0)}
CITIES = ["Amsterdam", "Bratislava", "Copenhagen", "Dublin", "Edinburgh", "Florence"]


def write_table(path, row_count, numeric_count, text_count):
    rng = np.random.default_rng(0)
    columns = {f"x{index}": rng.standard_normal(row_count).round(6) for index in range(numeric_count)}
    columns |= {f"city{index}": rng.choice(CITIES, row_count) for index in range(text_count)}
    pl.DataFrame(columns).write_csv(path)


def read_with_polars(path):
    return pl.read_csv(path).estimated_size()


def read_with_regdsl(path):
    return read_table(path).numbers.nbytes


def read_and_decode_text(path):
    """Also dictionary-encode each text column, which `read_table` defers until a column is used."""
    table = read_table(path)
    return table.numbers.nbytes + sum(table.to_text(name).codes.nbytes for name in table.cells)


def get_status_bytes(field):
    """Return a memory field of /proc/self/status, so this benchmark needs Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def measure_reader(read, path):
    """Return elapsed seconds, CPU seconds and peak bytes."""
    pl.read_csv(b"a\n1\n")  # starts the thread pool
    initial_bytes = get_status_bytes("VmRSS")
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    read(path)
    elapsed = time.perf_counter() - start_time
    return elapsed, time.process_time() - start_cpu_time, get_status_bytes("VmHWM") - initial_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="runs of each reader; the minimum is reported")
    repeats = parser.parse_args().repeats
    readers = {"polars": read_with_polars, "regdsl": read_with_regdsl, "regdsl, text decoded": read_and_decode_text}
    print("| table | reader | seconds | CPU seconds | peak MB | heap MB | table MB |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory, context.Pool(1, maxtasksperchild=1) as pool:
        path = Path(directory, "table.csv")
        for name, shape in SHAPES.items():
            write_table(path, *shape)
            table_size = read_with_polars(path) / MEGABYTE
            for reader_name, read in readers.items():
                if read is read_and_decode_text and not shape[2]:
                    continue
                runs = [pool.apply(measure_reader, (read, path)) for _ in range(repeats)]
                elapsed, cpu_time, peak_bytes = np.min(runs, axis=0)
                heap_size = (peak_bytes - path.stat().st_size) / MEGABYTE
                sizes = f"{peak_bytes / MEGABYTE:.0f} | {heap_size:.0f} | {table_size:.0f}"
                print(f"| {name} | {reader_name} | {elapsed:.2f} | {cpu_time:.2f} | {sizes} |")


if __name__ == "__main__":
    main()
