"""An EasyBuild site in a directory, and a user of its modules."""

import functools
import json
import os
import shlex
import subprocess
from pathlib import Path

from . import LAUNCH_MODES, WORK, get_clean_environment, helpers, images, run

LMOD = os.environ.get("LMOD_INIT", str(WORK / "lmod/lmod/lmod/init/bash"))
ENVIRONMENT_MODULES = str(WORK / "environment-modules/init/bash")
# The self-checks of eb and pytorch-doctor take seconds. Only `installed` and the tests that set ALL_CHECKS run them.
NO_CHECKS, ALL_CHECKS = {"EBTORCH_SKIP_CHECKS": "all"}, {"EBTORCH_SKIP_CHECKS": ""}
# Defines `show`, which prints the environment without the module tool's state. PATH is reset, because Lmod would remove
# its duplicate entries.
SHOW_ENVIRONMENT = """
    PATH=/usr/bin:/bin:$(dirname $(type -P singularity))
    show() { env | grep -vE '^(_*LMOD|_Module|__MODULES|LOADEDMODULES|_LMFILES_|MODULEPATH)' | sort; }"""


class Site:
    def __init__(self, path, *, init=LMOD):
        self.path, self.init = Path(path), init
        self.path.mkdir(parents=True, exist_ok=True)
        self.env = get_clean_environment() | {
            "HOME": str(self.path),
            "EASYBUILD_PREFIX": str(self.path),
            "EASYBUILD_ALLOW_USE_AS_ROOT_AND_ACCEPT_CONSEQUENCES": "1",
            "EASYBUILD_TMP_LOGDIR": str(self.path / "logs"),
            "EBTORCH_IDLE_SECONDS": "5",
            "EBTORCH_HOST_PYTHON": helpers.HOST_PYTHON,
            **NO_CHECKS,
        }

    def write_easyconfig(self, layout="system", **parameters):
        """Write an easyconfig for one of the stub images, or for none. None removes a parameter."""
        values = {"easyblock": "PyTorchContainer", "name": "PyTorch", "homepage": "https://pytorch.org/"}
        values |= {"description": "A test.", **(images.LAYOUTS | images.FAMILIES).get(layout, images.LAYOUTS["system"])}
        if layout:
            values |= {"sources": [f"{layout}.sif"], "image_dirs": [str(images.get_sif(layout).parent)]}
        values = {
            name: value for name, value in (values | parameters | {"moduleclass": "ai"}).items() if value is not None
        }
        path = self.path / "PyTorch.eb"
        path.write_text("toolchain = SYSTEM\n" + "".join(f"{name} = {value!r}\n" for name, value in values.items()))
        return path

    def write_addon(self, name, requirements, on=(("PyTorch", "2.13.0"),), **parameters):
        """Write the easyconfig of a PyTorchLayer, whose wheels are in the site's directory."""
        values = {"easyblock": "PyTorchLayer", "name": name, "version": "1", "homepage": "https://pytorch.org/"}
        values |= {"description": "A test.", "dependencies": list(on), "pip_requirements": requirements}
        values |= {"pip_wheel_dir": str(self.path / "wheels"), **parameters}
        path = self.path / f"{name}-1.eb"
        path.write_text("toolchain = SYSTEM\n" + "".join(f"{key} = {value!r}\n" for key, value in values.items()))
        return path

    def format_eb_script(self, *arguments):
        """Return arguments for `env -i` that run eb as the site's maintainer from within a user's script."""
        return shlex.join([*(f"{name}={value}" for name, value in self.env.items()), *self.build_command(*arguments)])

    def build_command(self, *arguments, prefix=()):
        return [*prefix, "bash", "-c", f'source {self.init}; exec eb "$@"', "-", *map(str, arguments)]

    def eb(self, *arguments, prefix=(), env=None, **options):
        # The paths in an easystack are relative to the directory where it was generated.
        options.setdefault("cwd", (self.path / arguments[1]).parent if arguments[0] == "--easystack" else self.path)
        return run(self.build_command(*arguments, prefix=prefix), env=self.env | (env or {}), **options)

    def generate_from_matrix(self, *lines):
        """Write `lines` as the matrix, then lock and generate. Return the paths of the add-ons' easyconfigs."""
        (self.path / "ebtorch.yaml").write_text("\n".join(["format: 1", *lines]))
        run(["bash", "-c", f"source {self.init}; ebtorch lock && ebtorch generate"], env=self.env, cwd=self.path)
        return sorted(path for path in self.path.glob("easyconfigs/*.eb") if not path.name.startswith("PyTorch-"))

    def install(self, layout="system", *arguments, **parameters):
        self.eb(self.write_easyconfig(layout, **parameters), *arguments)
        return self

    def eb_expecting_failure(self, *arguments, **options):
        """Run eb, assert that it fails without a traceback, and return its output on one line."""
        result = self.eb(*arguments, check=False, **options)
        assert result.returncode != 0, result.output
        assert "Traceback" not in result.output and "EasyBuild crashed" not in result.output, result.output
        return " ".join(result.output.split())

    @property
    def root(self):
        entry_scripts = self.path.glob("software/**/PyTorch/*/libexec/entry")
        (entry,) = (path for path in entry_scripts if "revisions" not in path.parts)
        return entry.parents[1]

    @property
    def revision(self):
        return (self.root / "current").resolve()

    @property
    def manifest(self):
        return json.loads((self.root / "libexec/record.json").read_text())

    def create_user(self, home, **env):
        user = User(self, Path(home), env)
        # Evaluate the cached properties now, because a test may install another module later.
        assert user.root and user.packages
        return user


class User:
    def __init__(self, site, home, env):
        self.site, self.home = site, home
        home.mkdir(parents=True, exist_ok=True)
        self.env = {name: value for name, value in get_clean_environment().items() if not name.startswith("PIP_")}
        self.env |= {"HOME": str(home), "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(home / "wheels")}
        self.env |= {
            "EBTORCH_IDLE_SECONDS": "5",
            **NO_CHECKS,
            **LAUNCH_MODES.get(os.environ.get("TEST_LAUNCH_MODE"), {}),
            **env,
        }
        if "TEST_HOST_PYTHON" in os.environ:
            self.env["EBTORCH_HOST_PYTHON"] = helpers.HOST_PYTHON

    @functools.cached_property
    def root(self):
        return self.site.root

    @functools.cached_property
    def packages(self):
        return (
            self.home / ".local/share/ebtorch" / json.loads((self.root / "libexec/record.json").read_text())["module"]
        )

    def build_command(self, script, *, load=True, prefix=()):
        preamble = f"source {self.site.init}; module use {self.site.path}/modules/all{{,/Core}} 2>/dev/null\n"
        preamble += f"module load {'PyTorch' if load is True else load} || exit\n" if load else ""
        # Root in a restricted container needs --userns, which host commands add by themselves.
        preamble += 'singularity_exec() { singularity --silent exec --userns "$@"; }\nset -eo pipefail\n'
        return [*prefix, "bash", "-c", preamble + script]

    def sh(self, script, *, load=True, prefix=(), env=None, **options):
        """Run a script after `module load PyTorch`. It stops at the first failure."""
        options.setdefault("cwd", self.home)
        return run(self.build_command(script, load=load, prefix=prefix), env=self.env | (env or {}), **options)

    def get_output_lines(self, script, **options):
        return self.sh(script, **options).stdout.splitlines()

    def run_expecting_failure(self, script, **options):
        """Run `script`, assert that it fails without a traceback, and return its output on one line."""
        result = self.sh(script, check=False, **options)
        assert result.returncode != 0, result.output
        assert "Traceback" not in result.output, result.output
        return " ".join(result.output.split())

    def python(self, code, *arguments, env=None, **options):
        """Run the module's Python by its path, with no module loaded."""
        options.setdefault("cwd", self.home)
        return run([self.root / "bin/python", "-c", code, *arguments], env=self.env | (env or {}), **options)

    def start_python(self, code):
        """Start the module's Python with pipes on stdin and stdout, and return the Popen."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen([self.root / "bin/python", "-uc", code], env=self.env, cwd=self.home, **pipes)
