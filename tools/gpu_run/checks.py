"""The checks of the installed module. Each returns a line for the report, or raises StepError."""

from __future__ import annotations

import math
import re
import sys
from dataclasses import dataclass

from .machine import PROGRAMS, Machine, parse_report
from .running import Runner, StepError
from .site import Site

# How much longer work may take on the GPU through the module. It should take the same; the rest allows for noise.
MAX_TIME_RATIO = 1.10
ROUND_COUNT = 3


def find_expected_lines(pattern: str, output: str) -> list[str]:
    if not (found := re.findall(pattern, output, re.MULTILINE)):
        raise StepError(f"The output lacks {pattern!r}:\n{output}")
    return found


@dataclass(frozen=True)
class Checks:
    site: Site
    native: Runner
    machine: Machine
    device: str

    def _get_example_path(self, name: str) -> str:
        return f"{self.site.directory}/software/PyTorch/{self.machine.release}/examples/{name}"

    def _copy_program(self, name: str) -> str:
        """A container need not see the clone."""
        copy = self.site.directory / name
        copy.write_bytes((PROGRAMS / name).read_bytes())
        return str(copy)

    def check_doctor(self) -> str:
        output = self.site.run_with_module("pytorch-doctor")
        find_expected_lines(rf"^GPUs +{len(self.machine.gpus)} seen", output)
        find_expected_lines(rf"^torch +{re.escape(self.machine.torch)} ", output)
        find_expected_lines(rf"^Tensor test .* on {self.device} sums to 512$", output)
        return "; ".join(find_expected_lines(r"^(?:Container|Not joined|WARNING|Result) +(.*)", output))

    def check_training(self) -> str:
        script, losses = self._get_example_path("train.py"), []
        for output in self.site.run_with_module("python", script), self.native(sys.executable, script):
            find_expected_lines(rf"^torch .* on {self.device}$", output)
            losses.append(float(find_expected_lines(r"^step 300 +loss (\S+)", output)[0]))
        line = f"loss {losses[0]} on {self.device}, and {losses[1]} with no container"
        if not (losses[0] < 0.01 and math.isclose(*losses, rel_tol=0.05)):
            raise StepError(f"{line}. They should agree, and be below 0.01.")
        return line

    def check_torch_compile(self) -> str:
        program = self._copy_program("compiled.py")
        try:
            return parse_report(self.site.run_with_module("python", program, self.device))
        except StepError as error:
            try:
                self.native(sys.executable, program, self.device)
            except StepError:
                raise StepError(f"{error}\nIt fails with no container too. Has this machine a compiler?") from None
            raise StepError(f"{error}\nIt works with no container.") from None

    def check_extension(self) -> str:
        """An add-on, compiled with the GPU hidden, as on a login node."""
        code = "import torch; print('report: \"%d.%d\"' % torch.cuda.get_device_capability())"
        targets = sorted({"8.0", "9.0", parse_report(self.native(sys.executable, "-c", code))})
        self.site.install_extension(self.machine, targets)
        code = "import torch, doubling; x = torch.arange(4.0, device='cuda'); "
        code += "doubling.double_in_place(x.data_ptr(), 4); print(x.tolist())"
        output = self.site.run_with_module("python", "-c", code, name="doubling")
        find_expected_lines(r"^\[0.0, 2.0, 4.0, 6.0\]$", output)
        return f"a kernel that was built for {', '.join(targets)} gives right values"

    def check_all_reduce(self) -> str:
        on_gpu = self.device == "cuda"
        ranks, backend = (len(self.machine.gpus), "nccl") if on_gpu else (2, "gloo")
        command = [
            "conda-torchrun",
            f"--nproc_per_node={ranks}",
            self._get_example_path("allreduce.py"),
            "--mib",
            "1",
            "16",
        ]
        output = self.site.run_with_module(*command, *([] if on_gpu else ["--cpu"]))
        for rank in range(ranks):
            find_expected_lines(
                rf"rank {rank} of {ranks}: .*, {f'cuda:{rank}' if on_gpu else 'cpu'}, {backend}$", output
            )
        (bandwidth,) = find_expected_lines(r"^ +16 MiB .* (\S+ GB/s)", output)
        return f"{backend}, " + (f"{ranks} ranks, {bandwidth}" if ranks > 1 else "1 rank, so nothing crossed a link")

    def check_speed(self) -> str:
        program, ours, theirs = self._copy_program("speed.py"), [], []
        # Alternate, so that a GPU that warms up slows both alike.
        for _ in range(ROUND_COUNT):
            theirs.append(parse_report(self.native(sys.executable, program, self.device)))
            ours.append(parse_report(self.site.run_with_module("python", program, self.device)))
        return compare_timings(ours, theirs, enforce_limit=self.device == "cuda")


def compare_timings(ours: list[dict[str, float]], theirs: list[dict[str, float]], *, enforce_limit: bool) -> str:
    ratios = {name: min(run[name] for run in ours) / min(run[name] for run in theirs) for name in ours[0]}
    line = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items()) + " of the time with no container"
    if enforce_limit and max(ratios.values()) > MAX_TIME_RATIO:
        raise StepError(f"{line}. The most allowed is {MAX_TIME_RATIO:.2f}. Is another program using this machine?")
    return line if enforce_limit else f"{line} (not judged on a CPU)"
