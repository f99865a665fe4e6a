"""An easyblock for test_easybuild_internals.py. Without a container, it checks the EasyBuild internals that we use.

It writes the name of each check, with its traceback if it failed, to the file in $VERDICTS.
"""

import atexit
import contextlib
import functools
import inspect
import json
import os
import tempfile
import traceback
from pathlib import Path

from easybuild.easyblocks.generic import pytorchcontainer, pytorchlayer
from easybuild.easyblocks.generic._ebtorch.install import easybuild_internals as internals
from easybuild.framework.easyblock import EasyBlock
from easybuild.tools import filetools, run, version
from easybuild.tools.config import build_option

# In the order in which EasyBuild first calls them.
OVERRIDDEN = """
    run_all_steps run_step fetch_step obtain_file check_readiness_step remove_module_file extract_step patch_step
    prepare_step configure_step build_step make_installdir install_step sanity_check_step make_module_step
    make_module_description make_extension_list make_module_dep make_module_req make_module_extra permissions_step
    close_log
""".split()
# These are called before a run, or only in some runs.
ALSO_OVERRIDDEN = ["check_checksums", "extra_options", "gen_installdir", "sanity_check_cuda"]
# An older release lacks them, and the overrides then do no harm.
ADDED_IN = {"make_extension_list": "5.0.0", "sanity_check_cuda": "5.1.0"}
VERDICTS, CALLS = {}, []
# The tests patch EasyBuild here.
exec(os.environ.get("CHANGE_EASYBUILD", ""))


@contextlib.contextmanager
def check(name):
    try:
        yield
        VERDICTS.setdefault(name, "")
    except Exception:
        VERDICTS[name] = traceback.format_exc(limit=-2)


def require(condition, message=""):
    """eb runs Python with -O, which drops `assert`."""
    if not condition:
        raise AssertionError(message)


def filter_by_version(names):
    return [name for name in names if ADDED_IN.get(name, "4") <= version.VERSION]


def check_overrides():
    blocks = pytorchcontainer.PyTorchContainer, pytorchlayer.PyTorchLayer
    our_classes = {owner for block in blocks for owner in block.__mro__ if owner not in EasyBlock.__mro__}
    listed = filter_by_version([*OVERRIDDEN, *ALSO_OVERRIDDEN])
    shared = {
        name for owner in our_classes for name in vars(owner) if not name.startswith("__") and hasattr(EasyBlock, name)
    }
    for name in shared.union(listed):
        with check(f"EasyBlock.{name}"):
            require(name in listed, "EasyBuild has taken a name of ours, or the list lacks a new override")
            require(name in shared, "EasyBuild no longer has it, or we no longer override it")
            require(name in CALLS or name in ALSO_OVERRIDDEN, "EasyBuild no longer calls it")
            upstream_parameters = inspect.signature(getattr(EasyBlock, name)).parameters.values()
            arguments = [
                parameter.name for parameter in upstream_parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
            ]
            for owner in (owner for owner in our_classes if name in vars(owner)):
                inspect.signature(getattr(owner, name)).bind(*arguments)
                # Upstream's easyblocks too have another name for this one's argument.
                if name != "extra_options":
                    inspect.signature(getattr(owner, name)).bind(**dict.fromkeys(arguments))
    with check("the order of the steps"):
        # A fake module is generated for the extensions, so the module methods have no fixed position.
        steps = [name for name in OVERRIDDEN if not name.startswith(("make_module", "make_extension"))]
        require([name for name in dict.fromkeys(CALLS) if name in steps] == [name for name in steps if name in CALLS])
        require(CALLS.index("sanity_check_step") < CALLS.index("the real module") < CALLS.index("permissions_step"))


class Checks(EasyBlock):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.lookups = {}

    def run_all_steps(self, *args, **kwargs):
        atexit.register(self.write_verdicts)
        return super().run_all_steps(*args, **kwargs)

    def run_step(self, step, step_methods):
        def record_last_call():
            CALLS.append("last")

        with (
            internals.override_installdir(self, f"{self.installdir}/new")
            if step == "install"
            else contextlib.ExitStack()
        ):
            super().run_step(step, internals.append_step_method(step_methods, record_last_call))
        with check("append_step_method"):
            require(CALLS[-1] == "last")

    def obtain_file(self, filename, *args, **kwargs):
        self.lookups[filename] = internals.is_optional_file(kwargs)
        return super().obtain_file(filename, *args, **kwargs)

    def extract_step(self):
        internals.mark_as_unpacked(self.src[0], tempfile.mkdtemp(dir=self.builddir, prefix="unpacked"))

    def prepare_step(self, *args, **kwargs):
        internals.skip_compiler_wrappers(self)
        super().prepare_step(*args, **kwargs)
        with check("skip_compiler_wrappers"):
            require("rpath_wrappers" not in os.environ["PATH"] and build_option("rpath"))
        with check("get_parallel_job_count"):
            require(1 <= internals.get_parallel_job_count(self) <= os.cpu_count())
        with check("mark_as_unpacked"):
            require(Path.cwd().name.startswith("unpacked"))

    def configure_step(self):
        with check("is_optional_file"):
            require(self.lookups == {"source.txt": False, "checksums.json": True})
        with check("get_parameter_values_in_run"):
            require(internals.get_parameter_values_in_run("name") == ["Checks"])
        with check("get_lock_path"):
            lock = internals.get_lock_path(self)
            require(lock.is_dir() and str(lock) == filetools.det_lock_path(lock.stem))
            # `ebtorch remove` depends on this name.
            require(lock.name.endswith("_Checks_1.lock"))

    def build_step(self):
        # For find_temporary_files.
        (getattr(run, "run_shell_cmd", None) or run.run_cmd)("true")

    def install_step(self):
        with check("override_installdir"):
            require(self.cfg["modextravars"]["HERE"].endswith("/new"))
        Path(self.installdir, "bin").mkdir()
        Path(self.installdir, "bin/program").touch()

    def sanity_check_step(self):
        super().sanity_check_step({"files": ["new/bin/program"], "dirs": []})

    def make_module_step(self, fake=False):
        path = super().make_module_step(fake=fake)
        if not fake:
            CALLS.append("the real module")
            self.check_module_text()
            self.check_temporary_module_file()
        return path

    def check_module_text(self):
        with check("override_parameters"):
            with internals.override_parameters(self, modextravars={}):
                require("HERE" not in self.make_module_extra())
            require("HERE" in self.make_module_extra() and "%(" in self.cfg.get_ref("modextravars")["HERE"])
        with check("generate_help_text"):
            text = internals.generate_help_text(self, r"a\tb %(name)s")
            require(self.cfg["description"] in text and "Usage\n=====\na\\tb %(name)s\n" in text)
        with check("generate_whatis_lines"):
            require(f"Description: {self.cfg['description']}" in internals.generate_whatis_lines(self))
        with check("get_statements_after_help"):
            rest, whole = internals.get_statements_after_help(self, self.make_module_description), self.mod_filepath
            require(self.installdir in rest and "conflict" in rest and "whatis" not in rest)
            before = Path(whole).read_text().partition(rest)[0]
            require(before.rstrip().splitlines()[-1].lstrip().startswith(("whatis", "module-whatis")))
        with check("drop_search_paths"), internals.override_installdir(self, f"{self.installdir}/new"):
            require("PATH" in self.make_module_req())
            if internals.drop_search_paths(self):
                require("PATH" not in self.make_module_req() and "EXTRA" in self.make_module_req())
            else:
                require("EXTRA" in self.make_module_extra())

    def check_temporary_module_file(self):
        def stat_module_files():
            files = Path(self.mod_filepath).parents[2].glob("*/Checks/1*")
            return {path: (path.lstat().st_ino, path.lstat().st_ctime_ns) for path in files}

        with check("redirect_module_file"):
            temporary_path, before = Path(tempfile.mkdtemp(), "temporary-module"), stat_module_files()
            with internals.redirect_module_file(self, temporary_path):
                super().make_module_step()
            require(
                self.installdir in temporary_path.read_text() and len(before) == 2 and stat_module_files() == before
            )

    def permissions_step(self):
        with check("override_build_option"):
            with internals.override_build_option("group_writable_installdir", True):
                super().permissions_step()
            require(os.stat(self.installdir).st_mode & 0o020 and not build_option("group_writable_installdir"))

    def close_log(self):
        with check("find_temporary_files"):
            # The easyconfig and the environment both contain $MARKER.
            files = (path for path in Path(os.environ["EASYBUILD_TMPDIR"]).rglob("*") if path.is_file())
            files_with_marker = {path for path in files if os.environ["MARKER"] in path.read_text(errors="replace")}
            our_files = {path for path in files_with_marker if path.name == "temporary-module" or path.suffix == ".py"}
            require(
                files_with_marker and files_with_marker - our_files - set(internals.find_temporary_files(self)) == set()
            )
        super().close_log()
        with check("find_archived_easyconfigs"):
            require(len(internals.find_archived_easyconfigs(self)) == 1)

    def write_verdicts(self):
        check_overrides()
        Path(os.environ["VERDICTS"]).write_text(json.dumps(VERDICTS))


def record_calls(name, method):
    @functools.wraps(method)
    def wrapper(*args, **kwargs):
        CALLS.append(name)
        return method(*args, **kwargs)

    return wrapper


for _name in OVERRIDDEN:
    if hasattr(Checks, _name):
        setattr(Checks, _name, record_calls(_name, getattr(Checks, _name)))
