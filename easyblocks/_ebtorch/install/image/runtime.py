"""Run Apptainer or SingularityCE at install time."""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from easybuild.base import fancylogger
from easybuild.tools.build_log import EasyBuildError

from ...launcher.host.runtime import is_restricted_root
from ...model.urls import redact_credentials

_log = fancylogger.getLogger("pytorchcontainer", fname=False)
Argv = Sequence["str | Path"]
# Progress output of the runtime and the SquashFS tools, which also surrounds an error.
PROGRESS_PATTERN = re.compile(
    r"INFO: |created \d+ |\[[= |/\\-]*\] +\d+/\d+|Parallel (un|mk)squashfs|\d+ inodes \(|Copying (blob|config) "
)
ERROR_PATTERN = re.compile(
    r"\b(FATAL|ERROR|[Ee]rror:|[Ff]atal:|\w+Error:)|^E: |: not found|command not found|No such file|No space left"
    r"|quota exceeded|Permission denied|not permitted|Killed|Segmentation fault|Illegal instruction"
)


def run_command(
    command: Argv, *, env: Mapping[str, str] | None = None, cwd: Path | None = None, stream_output: bool = False
) -> subprocess.CompletedProcess[str]:
    """Run a command, and log its output. `stream_output` prints the output too, as it comes.

    EasyBuild's run_shell_cmd would save the environment, with any registry password, beside its logs.
    """
    argv = [str(argument) for argument in command]
    _log.info("Running %s", redact_credentials(shlex.join(argv)))
    lines = []
    with subprocess.Popen(
        argv,
        env=env,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        try:
            for line in process.stdout or ():
                lines.append(line)
                if stream_output:
                    print("   ", redact_credentials(line), end="", flush=True)
        except BaseException:
            process.terminate()
            raise
    _log.info("Exit status %s, output:\n%s", process.returncode, redact_credentials("".join(lines)))
    return subprocess.CompletedProcess(argv, process.returncode, "".join(lines))


def get_output_tail(result: subprocess.CompletedProcess[str], line_count: int = 8) -> str:
    """Return the first `line_count` error lines, which may be far from the end, and the last `line_count` lines."""
    uncolored = re.sub(r"\x1b\[[\d;]*m", "", result.stdout)
    lines = [line for line in uncolored.splitlines() if line.strip() and not PROGRESS_PATTERN.match(line)]
    error_indexes = [index for index, line in enumerate(lines) if ERROR_PATTERN.search(line)]
    indexes = sorted({*error_indexes[:line_count], *range(len(lines))[-line_count:]})
    return redact_credentials("\n".join(lines[index] for index in indexes)) or f"exit status {result.returncode}"


@dataclass(frozen=True)
class Runtime:
    path: str

    @staticmethod
    def find_executable() -> str | None:
        return shutil.which("apptainer") or shutil.which("singularity")

    @classmethod
    def find_on_path(cls) -> Runtime:
        path = cls.find_executable()
        if not path:
            raise EasyBuildError(
                "Neither apptainer nor singularity is on PATH. Install one, load its module, or list it in dependencies"
            )
        return cls(os.path.abspath(path))

    @functools.cached_property
    def _build_configuration(self) -> str:
        return run_command([self.path, "buildcfg"]).stdout

    @property
    def configuration_path(self) -> str:
        """The path of the runtime's configuration file."""
        return "".join(
            re.findall(r"^(?:APPTAINER|SINGULARITY)_CONF_FILE=(.*)", self._build_configuration, re.MULTILINE)[:1]
        )

    @functools.cached_property
    def tool_path(self) -> str:
        """The directories of the SquashFS tools that belong to this runtime, joined by colons."""
        libexec = re.findall(r"^LIBEXECDIR=(.*)", self._build_configuration, re.MULTILINE)
        directories = [f"{directory}/{name}/bin" for directory in libexec for name in ("apptainer", "singularity")]
        directories += [os.path.dirname(os.path.realpath(self.path)), os.environ["PATH"], "/usr/sbin", "/sbin"]
        tools = [
            shutil.which(tool, path=":".join(directories)) for tool in ("squashfuse_ll", "mksquashfs", "unsquashfs")
        ]
        return ":".join(dict.fromkeys(os.path.dirname(tool) for tool in [*tools, self.path] if tool))

    def has_option(self, subcommand: str, option: str) -> bool:
        return option in run_command([self.path, subcommand, "--help"]).stdout

    def build_environment(self, **settings: str | Path) -> dict[str, str]:
        """Return os.environ without the variables that affect a container. `settings` get both runtimes' prefixes."""
        excluded_pattern = re.compile(r"PYTHON|BASH_ENV$|LD_PRELOAD$|(APPTAINER|SINGULARITY)(ENV_|_BIND|_MOUNT)")
        env = {name: value for name, value in os.environ.items() if not excluded_pattern.match(name)}
        env["PATH"] += ":" + self.tool_path
        for name, value in settings.items():
            env[f"APPTAINER_{name}"] = env[f"SINGULARITY_{name}"] = str(value)
        return env

    def run_in_container(
        self,
        image: Path,
        command: Argv,
        *,
        binds: Iterable[str] = (),
        options: Argv = (),
        env: Mapping[str, str] | None = None,
        stream_output: bool = False,
    ) -> subprocess.CompletedProcess[str]:
        argv = [self.path, "--silent", "exec", *options]
        if is_restricted_root():
            argv.append("--userns")
        for bind in binds:
            argv += ["--bind", bind]
        return run_command(
            [*argv, image, *command], env=self.build_environment() if env is None else env, stream_output=stream_output
        )


def filter_existing_binds(binds: Iterable[str]) -> list[str]:
    """Return the binds whose source exists on this node."""
    return [bind for bind in binds if os.path.exists(bind.split(":")[0])]
