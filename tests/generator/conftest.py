import json
import os
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from ebtorch import cli
from ebtorch.planning.upstream import robot
from support import OFFLINE, run
from support.sites import Site


@dataclass
class CommandResult:
    status: int
    out: str
    err: str


class Maintainer:
    """Runs ebtorch and eb in a working directory that starts empty."""

    def __init__(self, directory, capsys):
        self.directory = directory
        self.output = directory / "easyconfigs"
        self._capsys = capsys

    def write(self, name, text):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode())
        return path

    def write_matrix(self, text):
        """Write ebtorch.yaml. Line 1 is the format key, so `text` starts on line 2."""
        return self.write("ebtorch.yaml", "format: 1\n" + textwrap.dedent(text).lstrip("\n"))

    def run(self, *arguments, status=0):
        result = CommandResult(cli.main(list(map(str, arguments))), *self._capsys.readouterr())
        assert result.status == status, result.out + result.err
        return result

    def generate(self, text, *arguments):
        self.write_matrix(text)
        return self.run("generate", *arguments)

    def generate_expecting_failure(self, text, *arguments):
        """Assert that `generate` fails and writes nothing, and return its error message."""
        self.write_matrix(text)
        before = self.read_files()
        message = self.run("generate", *arguments, status=2).err
        assert self.read_files() == before
        return message

    def list_cells(self, text, *arguments):
        self.write_matrix(text)
        listing = json.loads(self.run("list", "--json", *arguments).out)
        return {cell["module"].removeprefix("PyTorch/"): cell for cell in listing["cells"]}

    def read_easyconfig(self, name):
        return robot.parse_easyconfig(self.output / f"PyTorch-{name}.eb")

    def read_addon(self, name):
        return robot.parse_easyconfig(self.output / f"{name}.eb")

    def read_files(self, directory=None):
        directory = directory or self.directory
        return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}

    def run_offline(self, *command, **env):
        """Run a command with no network, since eb tries to download what it cannot find."""
        site = Site(self.directory / "site")
        environment = site.env | {"EASYBUILD_TMPDIR": str(site.path / "tmp")} | env
        return run([*OFFLINE, "bash", "-c", f'source {site.init}; "$@"', "-", *command], env=environment).stdout

    def parse_with_easybuild(self, paths):
        """Return each easyconfig's parameters, with templates and dependencies resolved."""
        script = Path(__file__).with_name("dump_easyconfigs.py")
        return json.loads(self.run_offline(sys.executable, script, *paths).splitlines()[-1])


@pytest.fixture
def maintainer(tmp_path, capsys, monkeypatch):
    for name in [name for name in os.environ if name.startswith("EASYBUILD_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    # With no eb on PATH, ebtorch searches the directory of sys.argv[0].
    monkeypatch.setattr(sys, "argv", [str(Path(sys.executable).with_name("ebtorch"))])
    return Maintainer(tmp_path, capsys)


@pytest.fixture(scope="session")
def upstream():
    """The directory of easybuild-easyconfigs."""
    return next(root for root in robot.get_configured_paths(None) if (root / "p" / "PyTorch").is_dir())


@pytest.fixture
def make_robot_path(tmp_path_factory, upstream):
    """Return a function that creates a robot path with all of upstream's files except the named ones."""

    def mirror_tree(source, target, excluded):
        for entry in source.iterdir():
            if any(entry in path.parents for path in excluded):
                (target / entry.name).mkdir()
                mirror_tree(entry, target / entry.name, excluded)
            elif entry not in excluded and entry.name != ".eb-path-index":
                (target / entry.name).symlink_to(entry)

    def make_mirror(*names):
        excluded = [upstream / name for name in names]
        assert all(path.is_file() for path in excluded)
        root = tmp_path_factory.mktemp("robot")
        mirror_tree(upstream, root, excluded)
        return root

    return make_mirror
