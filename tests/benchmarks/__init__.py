"""Benchmarks, reported as ratios of interleaved measurements. ./benchmark runs them; CI does not."""

import random
import statistics
import time

from support import run


def make_timer(command, **options):
    """Return a function that runs `command` and returns its wall time in seconds."""

    def measure_seconds():
        start = time.perf_counter()
        run(command, **options)
        return time.perf_counter() - start

    return measure_seconds


def print_comparison(workload, measurements, *, rounds, warm_up=True):
    """Print one table row per measurement, with its ratio to the first.

    The measurements are interleaved in random order, so that drift affects all of them equally.
    """
    samples_by_name = {name: [] for name in measurements}
    random_generator = random.Random(0)
    for _ in range(rounds + warm_up):
        for name in random_generator.sample(list(measurements), len(measurements)):
            samples_by_name[name].append(measurements[name]())
    baseline = statistics.median(next(iter(samples_by_name.values()))[warm_up:])
    for name, samples in samples_by_name.items():
        low, median, high = statistics.quantiles(samples[warm_up:], method="inclusive")
        print(
            f"| {workload} | {name} | {median:.3f} s | {low:.3f} to {high:.3f} | {median / baseline:.2f} |", flush=True
        )
        workload = ""
