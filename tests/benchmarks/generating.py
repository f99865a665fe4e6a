"""Generating many easyconfigs."""

import os
import shutil
import subprocess
import time

from . import make_timer, print_comparison

# For each kind: the number of cells that its entry yields per PyTorch version, and the entry.
KINDS = {
    "container": (
        10,
        """
  - pytorch: [{versions}]
    accelerator: [cpu, cuda/12.6, cuda/12.8, cuda/13.0, rocm/6.4]
    python: [3.11, 3.12]
    image_uri: docker://python:{{python}}-slim-bookworm
    wheels: torch
    profile: slingshot
""",
    ),
    "source": (
        2,
        """
  - pytorch: [{versions}]
    like: 2.9.1
    toolchain: foss/2024a
    accelerator: [cpu, cuda/12.6.0]
    checksums: "{checksum}"
""",
    ),
}


def benchmark_generate(directory):
    peak_megabytes = {}

    def make_generate_timer(kind, cell_count):
        cells_per_version, entry = KINDS[kind]
        versions = ", ".join(f"2.9.{100 + n}" for n in range(cell_count // cells_per_version))
        matrix, output = directory / f"{kind}-{cell_count}.yaml", directory / "output"
        matrix.write_text("format: 1\nbuilds:" + entry.format(versions=versions, checksum="0" * 64))

        def measure_seconds():
            start = time.perf_counter()
            command = ["ebtorch", "generate", "--matrix", matrix, "--output", output]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
                _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            assert status == 0 and len(list(output.glob("*.eb"))) == cell_count
            peak_megabytes[kind, cell_count] = usage.ru_maxrss / 1024
            shutil.rmtree(output)
            os.sync()
            return seconds

        return measure_seconds

    variants = {f"1,000 {kind} cells": make_generate_timer(kind, 1000) for kind in KINDS}
    print_comparison("`ebtorch generate`", {"`eb --version`": make_timer(["eb", "--version"]), **variants}, rounds=41)
    for kind in KINDS:
        print_comparison(
            "",
            {f"{cell_count:,} {kind} cells": make_generate_timer(kind, cell_count) for cell_count in (1000, 10000)},
            rounds=3,
            warm_up=False,
        )
        print(f"| | peak memory, 10,000 {kind} cells | {peak_megabytes[kind, 10000]:.0f} MB | | |")
