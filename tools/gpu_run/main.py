"""Install this machine's own torch as a container module, and check it on the GPU. See docs/gpu.md."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import tempfile
import textwrap
import time
from collections.abc import Callable
from pathlib import Path

from . import bundle, machine
from .checks import Checks
from .running import Runner, StepError
from .site import REPO, Site


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run-tests --gpu", description=__doc__)
    steps = "pack makes the bundle on a connected machine; rehearse tries both steps on a CPU"
    parser.add_argument("step", nargs="?", choices=["pack", "rehearse"], help=steps)
    parser.add_argument("--bundle", type=Path, default=REPO / ".work/gpu-bundle.tar.gz", help="default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="hide any GPU, and run the same checks on the CPU")
    parser.add_argument("--minutes", type=int, default=10, help="the time for the whole run; default: %(default)s")
    parser.add_argument("--keep", action="store_true", help="keep the image, the module and the logs")
    arguments = parser.parse_args()
    if arguments.step and arguments.step != sys.argv[1]:
        parser.error(f"{arguments.step} must come first")
    return arguments


def run_step(name: str, work: Callable[[], str]) -> bool:
    began = time.monotonic()
    try:
        passed, text = True, work()
    except (StepError, OSError) as error:
        passed, text = False, "\n" + textwrap.indent(str(error), "    ")
    print(f"{'ok' if passed else 'FAILED':7}{name:14}{time.monotonic() - began:4.0f} s  {text}", flush=True)
    return passed


def run(arguments: argparse.Namespace, directory: Path) -> None:
    began = time.monotonic()
    deadline = began + 60 * arguments.minutes
    if arguments.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    caches = dict.fromkeys(["TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"], str(directory / "native-cache"))
    native, site = Runner(directory, {**os.environ, **caches}, deadline), Site(directory, deadline)
    found = machine.describe_machine(native)
    if not arguments.cpu and not (found.cuda and found.gpus):
        raise StepError(f"torch {found.torch} sees no NVIDIA GPU. Name another Python in PYTHON, or pass --cpu.")
    print(f"torch {found.torch} of {sys.executable}, on {', '.join(found.gpus) or 'the CPU'}", flush=True)
    preparing = {
        "bundle": lambda: site.unpack_tools(arguments.bundle, found),
        "image": lambda: site.make_image(found),
        "eb": lambda: site.install_pytorch(found),
    }
    if not all(run_step(name, work) for name, work in preparing.items()):
        raise StepError("Nothing was checked.")
    checks = Checks(site, native, found, "cpu" if arguments.cpu else "cuda")
    named = {
        "doctor": checks.check_doctor,
        "training": checks.check_training,
        "torch.compile": checks.check_torch_compile,
        "all-reduce": checks.check_all_reduce,
        "speed": checks.check_speed,
    }
    if not arguments.cpu:
        named["extension"] = checks.check_extension
    if failed := [name for name, work in named.items() if not run_step(name, work)]:
        raise StepError(f"Failed: {', '.join(failed)}.")
    print(f"All checks passed on {'the CPU' if arguments.cpu else 'the GPU'} in {time.monotonic() - began:.0f} s.")


def main() -> None:
    arguments = parse_arguments()
    # The image is large, so it must be removed even when the run is cancelled.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if arguments.step == "pack":
            bundle.pack_bundle(REPO / ".work", arguments.bundle)
            print(f"Packed {arguments.bundle}, {arguments.bundle.stat().st_size / 1e6:.1f} MB.")
            return
        directory = Path(tempfile.mkdtemp(prefix="ebtorch-gpu-")).resolve()
        try:
            run(arguments, directory)
        finally:
            if arguments.keep:
                print(f"Kept {directory}.")
            else:
                _remove_directory(directory)
    except (StepError, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("The run was cancelled.")


def _remove_directory(directory: Path) -> None:
    """An installation has a read-only directory."""
    for path, _, _ in os.walk(directory):
        os.chmod(path, 0o700)
    shutil.rmtree(directory, ignore_errors=True)
    # The last command's helper outlives it for a moment, and may have made its directory for caches again.
    time.sleep(2)
    if directory.exists():
        shutil.rmtree(directory)
