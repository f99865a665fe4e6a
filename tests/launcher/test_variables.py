"""The precedence of environment variables: user, then site, then image. The image imitates NGC's."""

import json
import os
import socket

import pytest

from support import LAUNCH_MODES, PRIVATE_MOUNTS, build_once, run
from support.sites import Site

pytestmark = pytest.mark.slow
SITE_PARAMETERS = {
    "container_env": {"OMP_NUM_THREADS": "7", "ONLY_SITE": "site"},
    "multinode_env": {"TORCH_CUDA_ARCH_LIST": "9.0", "NCCL_SOCKET_IFNAME": "hsn0"},
    "container_paths": {"LD_LIBRARY_PATH": "/site/lib", "PATH": "/site/bin", "SITE_PLUGINS": "/site/plugins"},
}
LAUNCH_COMMANDS = {name: ("python", env) for name, env in LAUNCH_MODES.items()} | {
    "singularity": ("singularity_exec $SIF python", {})
}
# Mounts a private /dev, with the real devices and an empty file for each name in $DEVICES.
MOUNT_FAKE_DEV = """
    mkdir dev; mount -t tmpfs none dev; mkdir dev/{shm,infiniband}; (cd dev; touch $DEVICES)
    for name in null zero urandom fuse; do touch dev/$name; mount --bind /dev/$name dev/$name; done
    ln -s /proc/self/fd dev/fd; ln -s fd/0 dev/stdin; mount --rbind dev /dev
"""


@pytest.fixture
def user(shared, tmp_path):
    return Site(
        build_once(shared / "site-ngc", lambda path: Site(path).install("ngc", copy_image=False, **SITE_PARAMETERS))
    ).create_user(tmp_path)


@pytest.fixture(params=LAUNCH_COMMANDS)
def get_container_env(request, user):
    """Return a function that gets os.environ from the container, and asserts that stderr is empty."""
    command, launch_env = LAUNCH_COMMANDS[request.param]

    def get_container_env(**env):
        result = user.sh(f"{command} -c 'import json, os; print(json.dumps(dict(os.environ)))'", env=launch_env | env)
        assert result.stderr == ""
        return json.loads(result.stdout)

    return get_container_env


def test_precedence_is_user_then_site_then_image(get_container_env):
    names = ["OMP_NUM_THREADS", "TORCH_CUDA_ARCH_LIST", "PIP_CONSTRAINT", "NCCL_SOCKET_IFNAME", "SET_BY_ENTRYPOINT"]
    single_node, multinode = get_container_env(), get_container_env(SLURM_JOB_NODELIST="n[1-2]")
    assert [*map(single_node.get, names)] == [
        "7",
        "7.5 8.0 8.6 9.0 10.0 12.0+PTX",
        "/etc/pip/constraint.txt",
        None,
        "yes",
    ]
    assert [*map(multinode.get, names)] == ["7", "9.0", "/etc/pip/constraint.txt", "hsn0", "yes"]
    # One value equals the image's, and one is empty.
    user_env = dict(zip(names, ["1", "$(id)", "", "ib0", "no"], strict=True))
    assert get_container_env(SLURM_JOB_NODELIST="n[1-2]", **user_env).items() >= user_env.items()
    assert single_node["LD_LIBRARY_PATH"].startswith("/site/lib:/usr/local/cuda/compat/lib:")
    assert ":/runscripts:/site/bin:" in single_node["PATH"] and single_node["SITE_PLUGINS"] == "/site/plugins"
    assert single_node["ENTRYPOINT_NODE"] == socket.gethostname()


def test_host_software_variables_are_dropped_and_unusual_names_are_kept(get_container_env):
    host_env = {"EBROOTX": "/soft/x", "PIP_CONSTRAINT": "/soft/x/pins.txt", "CUDA_HOME": "/host", "a.b": "c"}
    container_env = get_container_env(
        APPTAINERENV_ONLY_SITE="forced", SINGULARITYENV_ONLY_SITE="forced", ONLY_SITE="plain", **host_env
    )
    assert [*map(container_env.get, [*host_env, "ONLY_SITE"])] == [
        "/soft/x",
        "/etc/pip/constraint.txt",
        "/usr/local/cuda",
        "c",
        "forced",
    ]


def test_the_entrypoint_runs_on_each_node(user):
    script = "hostname elsewhere; start-shell -c 'echo $ENTRYPOINT_NODE $NVIDIA_CPU_ONLY'"
    assert user.get_output_lines(script, prefix=[*PRIVATE_MOUNTS, "--uts"]) == ["elsewhere 1"]


@pytest.mark.parametrize("launch_mode", LAUNCH_MODES)
@pytest.mark.parametrize("name", ["LC_ALL", "LANG"])
def test_locale_missing_from_the_image_is_replaced(installed, tmp_path, launch_mode, name):
    user = installed("system").create_user(tmp_path, **LAUNCH_MODES[launch_mode])
    (tmp_path / "locales").mkdir()
    (tmp_path / "locales/en_US.UTF-8").symlink_to("/usr/lib/locale/C.utf8")
    env = {"LC_ALL": "", "LOCPATH": str(tmp_path / "locales"), name: "en_US.UTF-8"}
    result = run([user.root / "bin/start-shell", "-c", "x=é; echo ${#x}; perl -e 1"], env=user.env | env)
    assert result.output == "1\n"


@pytest.mark.parametrize("launch_mode", ["joined", "plain"])
def test_environment_variable_refers_to_the_host_file(installed, tmp_path, unbound_directory, launch_mode):
    user = installed("system").create_user(tmp_path, **LAUNCH_MODES[launch_mode])
    (unbound_directory / "data").write_text("data\n")
    # The image has the parent directories of all paths but the first, and its own file at the second.
    files = {
        "DATA": f"{unbound_directory}/data",
        "SSL_CERT_FILE": "/etc/hostname",
        "TABLE": "/usr/share/doc/bash/copyright",
    }
    env = files | {"NOTES": "/usr/share/doc/bash", "EDITOR": "/usr/bin/env", "IN_IMAGE": "/usr/lib"}
    script = 'cat "$DATA" "$SSL_CERT_FILE" "$TABLE" "$NOTES/copyright" | cksum'
    assert user.get_output_lines(f"start-shell -c '{script}; echo $EDITOR $IN_IMAGE'", env=env) == [
        *user.get_output_lines(script, env=env),
        "/usr/bin/env /usr/lib",
    ]


def test_triton_libcuda_path_is_set_when_the_driver_is_bound(user):
    script = "start-shell -c 'echo ${TRITON_LIBCUDA_PATH-none}'"
    (user.home / "libcuda.so.1").touch()
    driver_env = {"APPTAINER_CONTAINLIBS": str(user.home / "libcuda.so.1")}
    assert user.get_output_lines(f"{script}; TRITON_LIBCUDA_PATH=/mine {script}", env=driver_env) == [
        "/.singularity.d/libs",
        "/mine",
    ]
    assert user.get_output_lines(script) == ["none"]


def test_rocm_flag_is_passed_only_if_the_devices_would_be_missing(installed, tmp_path):
    count_flags = "EBTORCH_DEBUG=1 EBTORCH_MOUNT=runtime python -V 2>&1 | { grep -c -e --rocm || :; }"
    script = f"{MOUNT_FAKE_DEV}{count_flags}; APPTAINER_CONTAIN=1 {count_flags} || :"
    lines = (
        installed("conda").create_user(tmp_path).get_output_lines(script, env={"DEVICES": "kfd"}, prefix=PRIVATE_MOUNTS)
    )
    assert lines == ["0", "1"]


def test_the_doctor_warns_of_networks_that_the_container_cannot_use(user):
    report = user.sh(
        f"{MOUNT_FAKE_DEV}pytorch-doctor", env={"DEVICES": "infiniband/uverbs0 cxi0"}, prefix=PRIVATE_MOUNTS
    ).stdout
    assert "The node has InfiniBand, but for this Python libibverbs is missing" in report
    assert "The node has Slingshot, but for this Python libcxi.so.1 is missing" in report
    assert "no C and C++ compilers" in report and "no problem found" not in report
    assert "The node has" not in user.sh("pytorch-doctor").stdout


@pytest.mark.parametrize("name", ["SINGULARITY_BIND", "APPTAINER_BIND"])
def test_bind_variable_set_after_module_load_is_merged(installed, tmp_path, name):
    user = installed("system").create_user(tmp_path)
    code = "python -c 'import os, torch; print(os.path.isdir(\"/data\"))'"
    assert user.sh(f"export {name}=$PWD:/data; singularity_exec $SIF {code}").output == "True\n"
    runtime = user.site.manifest["runtime"]
    direct_command = f"export {{APPTAINER,SINGULARITY}}_BIND=$PWD:/data; {runtime} --silent exec --userns $SIF {code}"
    assert user.run_expecting_failure(direct_command).endswith("set that variable before 'module load'.")


def test_other_containers_can_be_built_and_written_to(installed, tmp_path):
    user = installed("conda").create_user(tmp_path)
    script = """
        apptainer --silent build --sandbox box $SIF
        apptainer --silent exec --userns --writable --no-home --pwd / box sh -c 'echo $PATH $WITH_CONDA >/made'
    """
    assert user.sh(script, prefix=PRIVATE_MOUNTS).returncode == 0
    assert str(user.root) not in (tmp_path / "box/made").read_text()
    assert not os.path.exists(tmp_path / "box/runscripts")
