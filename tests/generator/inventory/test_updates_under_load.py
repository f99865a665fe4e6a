"""Programs import late while the site runs eb with each option that writes to an installation, and then cleans up."""

import contextlib
import json
import random
import re
import stat
import subprocess

import pytest
import yaml

from support import images, index, native, wheels
from support.native_stack import CONTAINER, WHEEL

pytestmark = pytest.mark.slow
# It reads probe.late from disk several times a second. For each line on stdin, a child Python does so too.
PROGRAM = """
import importlib, select, subprocess, sys
import probe

while True:
    has_request = select.select([sys.stdin], [], [], 0.3)[0]
    sys.modules.pop("probe.lazy", None)
    importlib.invalidate_caches()
    assert importlib.import_module("probe.lazy").VERSION == probe.__version__
    if has_request:
        if not sys.stdin.readline():
            break
        child = subprocess.check_output([sys.executable, "-c", "import probe.lazy; print(probe.lazy.VERSION)"])
        print(probe.__version__, child.decode().strip(), flush=True)
"""
# eb's options, and whether they make a new revision current. A wheel cell refuses --skip-extensions.
SHORT_OPTIONS = {"--rebuild": True, "--rebuild --skip": True, "--module-only --rebuild": False}
ALL_OPTIONS = SHORT_OPTIONS | {
    "--force": True,
    "--module-only --force": False,
    "--module-only --rebuild --skip --set-default-module": False,
    "--sanity-check-only": False,
    "--rebuild --stop=install": False,
    "--rebuild --stop=sanitycheck": False,
    "--rebuild --stop=module": True,
    "--rebuild --skip-extensions --skip-sanity-check": True,
    "--rebuild --read-only-installdir": True,
    "--rebuild --group-writable-installdir --umask=002 --set-gid-bit --sticky-bit": True,
    "--rebuild --group=root": True,
    "--rebuild --remove-ghost-install-dirs --backup-modules --disable-pre-create-installdir": True,
    "--rebuild --try-amend=skipsteps=install,": False,
    "--rebuild --try-amend=buildininstalldir=True": False,
}


class Scenario:
    """A site with one module, whose package `probe` has a new version before each run of eb."""

    def __init__(self, directory, module, cleanup):
        self.site, self.module, self.cleanup = native.NativeSite(directory / "site"), module, cleanup
        self.user, self.index_directory = self.site.create_user(directory / "home"), directory / "index"
        self.root, self.release_count = self.site.path / "software" / module, 0
        # The version in each revision, and each running program with its revision and that one's files.
        self.versions, self.programs = {}, []
        native.write_stub_torch(self.index_directory)
        url = cleanup.enter_context(index.serve_directory(self.index_directory)).url
        entry = {"pytorch": "2.13.0", "accelerator": "cpu", "pip_index_url": f"{url}/simple"}
        entry |= {"pip_requirements": "probe", "arch": "x86_64"}
        if module == WHEEL:
            entry |= {"toolchain": "foss/2023a", "wheels": "torch"}
        else:
            entry |= {"sources": "system.sif", "image_dirs": str(images.get_sif("system").parent)}
        (self.site.path / "ebtorch.yaml").write_text(yaml.dump({"format": 1, "builds": [entry]}))
        (self.user.home / "program.py").write_text(PROGRAM)

    def get_current_revision(self):
        return int((self.root / "current").readlink().name)

    def run_eb(self, options, *, publishes):
        self.release_count += 1
        self.locked_version = version = f"{self.release_count}.0"
        wheels.write_wheel(
            self.index_directory, "probe", version, extra_files={"probe/lazy.py": f"VERSION = {version!r}\n"}
        )
        self.site.sh("ebtorch lock --upgrade; ebtorch generate")
        easyconfig = f"easyconfigs/{self.module.replace('/', '-')}.eb"
        result = self.site.eb(easyconfig, *options.split(), check=publishes)
        assert "Traceback" not in result.output, result.output
        assert (self.get_current_revision() not in self.versions) == publishes, (options, result.output)
        self.versions.setdefault(self.get_current_revision(), version)

    def snapshot_files(self, revision):
        """--module-only replaces the module file, and a deletion adds its own files."""
        paths = (self.root / "revisions" / str(revision)).rglob("*")
        statuses = {path: path.lstat() for path in paths if not path.name.startswith("modulefile")}
        return {
            (path, status.st_ino, status.st_mtime_ns, status.st_mode & stat.S_IROTH)
            for path, status in statuses.items()
            if stat.S_ISREG(status.st_mode) and path.suffix not in (".pyc", ".pth")
        }

    def start_program(self):
        command = self.user.build_command("exec python program.py", load=self.module)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        program = self.cleanup.enter_context(subprocess.Popen(command, env=self.user.env, cwd=self.user.home, **pipes))
        revision = self.get_current_revision()
        self.programs.append((program, revision, self.snapshot_files(revision)))
        self.check_programs("start")

    def check_programs(self, action):
        for program, revision, files in self.programs:
            assert program.poll() is None, action
            print(file=program.stdin, flush=True)
            assert program.stdout.readline().split() == [self.versions[revision]] * 2, action
            assert self.snapshot_files(revision) == files, action

    def check_new_shell(self, action):
        modules = json.loads(self.site.sh("ebtorch status --json").stdout)["modules"]
        (status,) = (entry for entry in modules if entry["module"] == self.module)
        outdated = re.search(r"probe (\S+) ->", " ".join(status["differences"]))
        assert status["state"] == ("stale" if outdated else "installed"), (action, status)
        reported = outdated[1] if outdated else self.locked_version
        loaded = self.user.get_output_lines("python -c 'import probe; print(probe.__version__)'", load=self.module)
        assert loaded == [reported] == [self.versions[self.get_current_revision()]], action

    def check(self, action):
        self.check_programs(action)
        self.check_new_shell(action)


@pytest.mark.parametrize("module", [CONTAINER, WHEEL], ids=["container", "wheel"])
@pytest.mark.parametrize(
    ("options", "seed"),
    [(SHORT_OPTIONS, 1), pytest.param(ALL_OPTIONS, 2, marks=[pytest.mark.long, pytest.mark.timeout(3600)])],
    ids=["short", "full"],
)
def test_no_program_fails_or_mixes_revisions(tmp_path, module, options, seed):
    random_generator, restricted = random.Random(seed), set()
    with contextlib.ExitStack() as cleanup:
        scenario = Scenario(tmp_path, module, cleanup)
        scenario.run_eb("--robot=easyconfigs", publishes=True)
        scenario.start_program()
        for option in random_generator.sample(sorted(options), len(options)):
            is_refused = module == WHEEL and "--skip-extensions" in option
            previous = scenario.get_current_revision()
            scenario.run_eb(option, publishes=options[option] and not is_refused)
            if "--group=" in option:
                # For root, Lmod ignores a module file that is not world-readable.
                restricted.add(scenario.get_current_revision())
                scenario.site.ebtorch(f"revisions {module} --switch {previous}")
            scenario.check(option)
            if random_generator.random() < 0.2:
                scenario.start_program()
        earlier = random_generator.choice(sorted(scenario.versions.keys() - restricted)[1:-1])
        for command in f"--switch {earlier}", "--prune --days 0", "--prune --days 0 --ignore-jobs":
            scenario.site.ebtorch(f"revisions {module} {command}")
            scenario.check(command)
        for command in "--yes", "--yes --ignore-jobs":
            scenario.site.ebtorch(f"remove {command} {module}")
            scenario.check_programs(f"remove {command}")
    assert [program.returncode for program, _, _ in scenario.programs] == [0] * len(scenario.programs)
