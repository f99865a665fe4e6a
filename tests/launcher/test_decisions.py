"""In-process tests of the launcher's decisions."""

import ast
import itertools
import os
import shlex

import pytest
from easybuild.easyblocks.generic._ebtorch.install.contents import launcher_files
from easybuild.easyblocks.generic._ebtorch.launcher import processes
from easybuild.easyblocks.generic._ebtorch.launcher.container import dispatch, environment, image, stubs
from easybuild.easyblocks.generic._ebtorch.launcher.host import (
    binds,
    container_key,
    exec_handler,
    programs,
    runtime,
    wrapper,
)
from easybuild.easyblocks.generic._ebtorch.launcher.host.file_systems import FileStatus
from easybuild.easyblocks.generic._ebtorch.launcher.ipc import messages
from easybuild.easyblocks.generic._ebtorch.model import addon_settings, files
from hypothesis import given, settings
from hypothesis import strategies as st

from support import launcher, run
from support.launcher import make_invocation, parse_environment

IMAGE_DIRECTORIES = "/opt /opt/venv /root /usr /usr/lib /usr/share /var /var/lib /var/lib/dpkg".split()
HOST_PATHS = """
    /etc/site.pem /home/me/ /opt/apps/ /opt/rocm/ /opt/plugin/ /opt/venv/ /scratch/a,b/ /swapfile /usr/local/cuda/
    /usr/local/lib/ /usr/projects/ /usr/share/tool.sh* /var/lib/data/ /var/spool/slurmd/ /we:ird/
"""
HOST_SYMLINKS = {
    "/home/me/data": "/var/lib/data",
    "/home/me/chain": "../me/toolkit/current",
    "/home/me/toolkit": "/opt/rocm",
    "/opt/rocm/current": "/var/spool/slurmd",
    "/home/me/loop": "loop",
}
TEXT = st.text(st.sampled_from("ab \t\n'\"\\$`(){}[]*?;&|<>#~!,:=/-é€"), max_size=12)
PATH_COMPONENTS = st.lists(
    st.sampled_from(["opt", "venv", "usr", "var", "lib", "etc", "tmp", "run", "x", "..", ""]), max_size=5
)


class FakeFileSystem:
    """The files of HOST_PATHS, where a directory ends in / and an executable in *."""

    def get_status(self, path):
        for entry in HOST_PATHS.split():
            if entry.startswith(path.rstrip("/") + "/") or entry.rstrip("*") == path:
                return FileStatus("executable" if entry == f"{path}*" else "file" if entry == path else "directory")
        return None

    def list_directory(self, directory):
        relative_paths = (entry.removeprefix(directory.rstrip("/") + "/") for entry in HOST_PATHS.split())
        return sorted({rest.split("/")[0].rstrip("*") for rest in relative_paths if rest and rest[0] != "/"})

    def read_link(self, path):
        return HOST_SYMLINKS.get(path, "")

    def resolve_path(self, path):
        return path


def plan_binds(command="python", env="", working_directory="/home/me", **site_settings):
    defaults = {
        "image_directories": IMAGE_DIRECTORIES,
        "automatic_binds": True,
        "image_search_paths": ["/opt/plugin/lib"],
    }
    config = launcher.make_settings(**defaults | site_settings)
    invocation = make_invocation(command, env, working_directory=working_directory)
    return binds.plan_binds(config, invocation, launcher.make_layers(), [], FakeFileSystem())


def test_default_binds_include_host_directories_but_no_toolkits():
    plan = plan_binds()
    assert plan.binds == ["/home", "/opt/apps", "/scratch", "/usr/projects", "/:/ebtorch-host"]
    assert (plan.mount_option_paths, plan.start_directory) == (["/we:ird"], "/")


@pytest.mark.parametrize(
    ("command", "env", "extra_binds"),
    [
        ("python /opt/apps/x --data=/scratch/y", "A=/home/z VIRTUAL_ENV=/opt/apps/v", []),
        ("python /var/spool/slurmd/job1/script", "", ["/var/spool/slurmd"]),
        ("python --toolkit=/usr/local/cuda/bin", "DATA=/var/lib/data/set", ["/usr/local/cuda", "/var/lib/data"]),
        ("python /var/lib/absent /opt/venv/x /etc/site.pem", "EBROOTX=/opt/rocm LIST=/opt/rocm:/a", []),
        ("python data/set", "", ["/var/lib/data"]),
        ("python sets=[loop,/home/me/data]", "", ["/var/lib/data"]),
        ("python ../../var/lib/data", "", ["/var/lib/data"]),
        ("python --input=chain/job1", "", ["/opt/rocm", "/var/spool/slurmd"]),
        ("python", "DATA=/home/me/data/set PYTHONPATH=/a:/home/me/toolkit", ["/var/lib/data", "/opt/rocm"]),
    ],
)
def test_invocation_adds_binds_only_for_the_system_directories_that_it_references(command, env, extra_binds):
    assert sorted(plan_binds(command, env).binds) == sorted(plan_binds().binds + extra_binds)


def test_environment_variables_are_relocated_for_files_that_the_image_shadows():
    env = "CERT=/etc/site.pem TOOL=/usr/share/tool.sh GONE=/etc/none DATA=/home/me"
    assert plan_binds(env=env).relocated_variables == {"CERT": "/ebtorch-host/etc/site.pem"}
    assert plan_binds(env=env, automatic_binds=False).relocated_variables == {}


def test_only_required_paths_are_bound_without_automatic_binds():
    plan = plan_binds("python /opt/apps", "HOME=/home/me DATA=/opt/apps", "/scratch/a,b", automatic_binds=False)
    assert (plan.binds, plan.mount_option_paths) == (["/home/me"], ["/scratch/a,b"])


def test_user_bind_takes_precedence_and_module_binds_are_omitted():
    env = "APPTAINER_BIND=d.sqsh:/scratch:image-src=/,ro,/old:/x:ro SINGULARITY_BIND=/b:/mnt"
    env += " EBTORCH_MODULE_BINDS=/old:/x:ro"
    plan = plan_binds(env=env, required_binds=["/home:/mnt"], optional_binds=["/absent:/y", "/opt/rocm"])
    assert plan.binds[-4:-1] == ["/home/me/d.sqsh:/scratch:image-src=/,ro", "/b:/mnt", "/opt/rocm"]
    assert "/scratch" not in plan.binds and plan.skipped_sources == ["/absent"]


@given(PATH_COMPONENTS)
def test_bind_never_shadows_an_image_directory(components):
    path = "/" + "/".join(components)
    bind_root = binds.get_bind_root(path, IMAGE_DIRECTORIES)
    if bind_root not in ("", binds.SHADOWED):
        assert files.is_within(path.replace("/var/run", "/run", 1), bind_root) or files.is_within(path, bind_root)
        protected = [*IMAGE_DIRECTORIES, *binds.IMAGE_ONLY_DIRECTORIES, *binds.EXCLUDED_DIRECTORIES]
        assert not any(files.is_within(directory, bind_root) for directory in protected)


@pytest.mark.parametrize(
    ("site_settings", "env", "expected_mode"),
    [
        ({}, "", "shared"),
        ({}, "EBTORCH_MOUNT=Private", "private"),
        ({}, "APPTAINER_OVERLAY=a.img", "private"),
        ({}, "SINGULARITY_FAKEROOT=1", "per-command"),
        ({}, "EBTORCH_MOUNT=runtime", "per-command"),
        ({"setuid": True}, "", "per-command"),
        ({"setuid": True}, "EBTORCH_JOIN=namespace", "shared"),
        ({"shared_container": False}, "EBTORCH_JOIN=namespace", "per-command"),
    ],
)
def test_launch_mode_and_its_reason(site_settings, env, expected_mode, monkeypatch):
    # A pytest worker has several threads, which would always select a per-command container.
    monkeypatch.setattr(container_key.files, "list_directory", lambda _: ["1"])
    config = launcher.make_settings(**{"shared_container": True} | site_settings)
    launch_mode, reason = container_key.choose_launch_mode(config, make_invocation(env=env))
    assert launch_mode == expected_mode and bool(reason) == (expected_mode == "per-command")


@pytest.mark.parametrize(
    ("container_path", "host_path"),
    [("/data/x", "/run/1/x"), ("/data/in/y", "/sets/y"), ("/database", "/database"), ("/ebtorch-host", "/")],
)
def test_container_path_maps_to_host_path(container_path, host_path):
    bind_list = ["/run/1/:/data", "/sets:/data/in/:ro", "/:/ebtorch-host"]
    assert binds.translate_to_host_path(container_path, bind_list) == host_path


def test_container_key_does_not_reveal_environment_values():
    hash_settings = container_key.hash_sensitive_settings
    assert "secret" not in repr(hash_settings({"HOME": "/home/me", "APPTAINERENV_TOKEN": "secret"}))
    assert hash_settings({"APPTAINERENV_X": "1"}) != hash_settings({"APPTAINERENV_X": "2"})


def test_connect_times_out_if_the_listener_never_accepts(monkeypatch):
    monkeypatch.setattr(messages, "CONNECT_TIMEOUT_SECONDS", 1)
    listener = messages.create_listener(name := f"ebtorch-test-{os.getpid()}")
    listener.listen(0)
    with pytest.raises(TimeoutError):
        [messages.connect_socket(name) for _ in range(3)]


def test_the_tasks_of_a_step_count_as_one_cgroup():
    first_task, second_task, other_step = (
        container_key.strip_task_cgroups(f"0::/slurm/job_1/{suffix}")
        for suffix in ("step_0/user/task_0", "step_0/user/task_1", "step_1")
    )
    assert first_task == second_task != other_step


@pytest.mark.parametrize(
    ("label", "can_join"),
    [("apptainer (unconfined)\n", True), ("apptainer (enforce)\n", False), ("container_t\0", False)],
)
def test_unconfined_security_profile_allows_joining(label, can_join):
    assert (image.normalize_security_label(label) == image.normalize_security_label("unconfined\n")) == can_join


def test_libglvnd_is_replaced_as_a_set():
    names = ["libGL.so.1", "libGLX.so.0", "libOpenCL.so.1"]
    loader_error = "true: version `GLIBC_2.38' not found (required by /.singularity.d/libs/{})"
    assert image.select_incompatible_libraries(names, loader_error.format("libGLX.so.0")) == names[:2]
    assert image.select_incompatible_libraries(names, loader_error.format("libOpenCL.so.1")) == names[2:]


@given(st.lists(st.booleans(), min_size=3, max_size=3).filter(any), TEXT)
def test_environment_precedence_is_user_then_site_then_image(is_set_by, user_value):
    values = [user_value, "site", "image"]
    user_env, site_env, image_env = (
        {"A": value} if is_set else {} for value, is_set in zip(values, is_set_by, strict=True)
    )
    config = launcher.make_settings(container_env=site_env)
    defaults = environment.apply_site_variables(config, image_env, several_nodes=False)
    invocation = make_invocation(env=user_env)
    merged = environment.merge_environments(config, invocation, launcher.make_layers(), image_env, defaults)
    assert merged["A"] == next(itertools.compress(values, is_set_by))


@pytest.mark.parametrize(
    ("locales", "expected"),
    [(["en_GB.utf8"], "LANG=en_GB.UTF-8"), (["C.utf8"], "LANG=C.UTF-8 LC_TIME=C.UTF-8"), ([], "")],
)
def test_missing_locales_are_replaced(locales, expected):
    env = parse_environment("LANG=en_GB.UTF-8 LC_TIME=fi_FI.UTF-8 LC_TERMINAL=iTerm2 LC_NAME=C")
    environment.replace_missing_locales(env, locales)
    assert env == parse_environment(f"{expected} LC_TERMINAL=iTerm2 LC_NAME=C")


ENVIRONMENTS = st.dictionaries(st.sampled_from("ABCDE"), TEXT)


@given(host_env=ENVIRONMENTS, container_env=ENVIRONMENTS, changed=ENVIRONMENTS)
def test_host_program_gets_the_host_environment_with_the_callers_changes(host_env, container_env, changed):
    changed = {name: value for name, value in changed.items() if value != container_env.get(name)}
    launcher_env = {"_EBTORCH_CHANGED": stubs.describe_changes(host_env, container_env), "PATH": "/inside"}
    restored = exec_handler.restore_host_environment(
        container_env | changed | launcher_env, host_env | {"PATH": "/host"}
    )
    assert restored == host_env | changed | {"PATH": "/host"}


@pytest.mark.parametrize("name", ["gcc-12", "x86_64-linux-gnu-ld", "python3.11", "mpif90", "nc-config", "clang++-17"])
def test_compilers_are_classified_as_toolchain(name):
    assert programs.is_toolchain(name) and not programs.is_toolchain("ffmpeg-7")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("-q exec -B /a x.sif ls -w", "x.sif"),
        ("exec --overlay a.sif --bind=b.sif x.sif", "x.sif"),
        ("exec -w x.sif", "writing"),
        ("build x.sif", "writing"),
        ("pull x.sif", ""),
    ],
)
def test_runtime_arguments_are_classified(arguments, expected):
    assert wrapper.classify_arguments(arguments.split()) == expected


def test_a_loaded_modules_settings_do_not_reach_the_runtime():
    env = "EBTORCH_MODULE_PATH=/m APPTAINERENV_PREPEND_PATH=/m:/mine SINGULARITYENV_PREPEND_PATH=/m"
    remaining_env = runtime.remove_module_settings(
        parse_environment(f"{env} APPTAINERENV_WITH_CONDA=/m/libexec/activate.sh")
    )
    assert remaining_env == parse_environment(
        "EBTORCH_MODULE_PATH=/m APPTAINERENV_PREPEND_PATH=/mine SINGULARITYENV_PREPEND_PATH=/mine"
    )


@given(TEXT)
def test_special_characters_round_trip_through_settings_and_messages(text):
    settings_module = launcher_files.format_settings_module({"a": [text]})
    assert ast.literal_eval(settings_module.partition("VALUES = ")[2]) == {"a": [text]}
    addon_script = f"# An add-on.\n_ET_ADDON_BASE={shlex.quote(text)}\n_ET_ADDON_AT=x\n"
    assert addon_settings.parse_assignments(addon_script)["BASE"] == text
    sender, receiver = messages.create_socket_pair()
    messages.send_message(sender, {text: (text, "\udcff")})
    assert messages.receive_message(receiver) == ({text: (text, "\udcff")}, [])


@settings(max_examples=20)
@given(TEXT)
def test_special_characters_are_quoted_in_the_activation_script(text):
    script = dispatch.build_activation_script(launcher.make_settings(), {"A": text, "odd.name": text})
    assert run(["bash", "-ec", f'{script}printf %s "$A"']).output == text


def test_process_identity_detects_pid_reuse():
    process = processes.Process(os.getpid())
    assert process.state and not processes.Process(process.pid, process.start_time - 1).state
