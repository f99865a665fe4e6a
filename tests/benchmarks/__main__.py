import os
import platform
import sys
import tempfile
from pathlib import Path

from support import WORK, run

from . import compiling, generating, installing, porting, starting, status

BENCHMARKS = {
    "start": starting.benchmark_start,
    "import": starting.benchmark_repeated_import,
    "compression": starting.benchmark_compression,
    "srun": starting.benchmark_srun,
    "mpi": starting.benchmark_mpi,
    "addons": starting.benchmark_addons,
    "install": installing.benchmark_install,
    "compile": compiling.benchmark_recompilation,
    "generate": generating.benchmark_generate,
    "port": porting.benchmark_port,
    "status": status.benchmark_status,
    "find": status.benchmark_find,
}

names = sys.argv[1:] or BENCHMARKS
if unknown := set(names) - set(BENCHMARKS):
    sys.exit(f"Unknown benchmark: {', '.join(unknown)}. Choose from: {', '.join(BENCHMARKS)}")
processor = next(
    (line.split(": ")[1] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "?"
)
print(f"{os.cpu_count()} cores of {processor}, Linux {platform.release()}, {run(['apptainer', '--version']).stdout}")
print("| Operation | Variant | Median | Quartiles | Ratio |\n|---|---|---|---|---|")
for name in names:
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=WORK) as directory:
        BENCHMARKS[name](Path(directory))
