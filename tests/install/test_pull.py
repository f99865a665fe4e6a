"""Pulling from a real registry, and what can go wrong with it."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys

import bcrypt
import pytest

from support import OFFLINE, REPO, UNPRIVILEGED, WORK, build_once, images, run
from support.registry import Proxy, find_free_port, serve_registry, write_oci_layout
from support.roots import Root
from support.runtimes import use_runtime
from support.sites import Site

pytestmark = pytest.mark.slow
WRONG_DIGEST = "sha256:" + "0" * 64
# Inside a namespace of the test's own, the user gets the last user namespace that is allowed.
LAST_NAMESPACE = ["unshare", "-Ur", "sh", "-c", 'echo 1 >/proc/sys/user/max_user_namespaces && exec "$@"', "-"]


def push_image(root, layout, port, name):
    """Return the image's digest."""
    digest = write_oci_layout(root, layout)
    options = ["--insecure-policy", "--dest-tls-verify=false", "--preserve-digests"]
    run(["skopeo", "copy", *options, f"oci:{layout}", f"docker://127.0.0.1:{port}/{name}:1"])
    return digest


@pytest.fixture(scope="session")
def store(shared):
    """The registry's storage, with `base` and its digest. That image is small, and has a stub for torch."""

    def fill_registry(directory):
        root = Root(directory)
        root.remove_git()
        root.install_torch("python3", images.TORCH["system"])
        root.remove("usr/lib/python3/dist-packages usr/share usr/sbin var/lib")
        with serve_registry(directory) as port:
            (directory / "base.digest").write_text(push_image(root.path, directory / "base", port, "base"))

    return build_once(shared / "registry", fill_registry)


@pytest.fixture
def proxy(store):
    with serve_registry(store) as port, Proxy(port) as proxy:
        yield proxy
        proxy.resumed.set()
        proxy.shutdown()


def write_pull_easyconfig(site, uri, **parameters):
    return site.write_easyconfig(None, image_uri=uri, **parameters)


def list_cached_images(site):
    return [path.name for path in site.path.glob("sources/p/PyTorch/*") if not path.name.endswith(".lock")]


@contextlib.contextmanager
def start_eb(site, *arguments):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(site.build_command(*arguments), env=site.env, cwd=site.path, **options) as process:
        try:
            yield process
            process.wait(120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def read_until(process, expected_message):
    assert any(expected_message in line for line in process.stdout), f"eb exited without printing {expected_message!r}"


def test_an_image_is_fetched_then_installed_offline(site, store, proxy, tmp_path):
    uri = f"docker://127.0.0.1:{proxy.port}/base:1@{(store / 'base.digest').read_text()}"
    easyconfig = write_pull_easyconfig(site, {"x86_64": uri, "aarch64": uri, "sparc": "docker://127.0.0.1:1/no"})
    assert "Creating SIF file" in site.eb(easyconfig, "--fetch", prefix=UNPRIVILEGED).stdout
    (name,) = list_cached_images(site)
    assert name.startswith("base-1-") and not list(site.path.glob("build/.*"))
    assert not (site.path / ".apptainer/cache").exists()
    site.eb(easyconfig, prefix=OFFLINE)
    assert site.manifest["compression"] == "lz4"
    assert site.create_user(tmp_path / "home").get_output_lines(
        "python -c 'import torch; print(torch.__version__)'"
    ) == ["2.13.0+cpu"]


@pytest.mark.long
def test_real_torch_is_pulled(site, proxy, tmp_path):
    digest = push_image(WORK / "rootfs", tmp_path / "layout", proxy.target, "real")
    site.eb(write_pull_easyconfig(site, f"docker://127.0.0.1:{proxy.port}/real:1@{digest}"), prefix=UNPRIVILEGED)
    assert site.create_user(tmp_path / "home").get_output_lines(
        "python -c 'import torch; print(torch.arange(5).sum())'"
    ) == ["tensor(10)"]


@pytest.mark.parametrize(
    ("missing_feature", "values", "expected_message"),
    [
        ("setuid", {"pip_requirements": ["torch"]}, "cannot mount a layer on this node"),
        ("namespaces", {}, "It needs user namespaces or a setuid installation"),
        ("conda", {"conda_tools": ["git"]}, "need micromamba, mamba or conda on PATH"),
        ("bind source", {"binds": ["/scrach"]}, "binds has /scrach"),
    ],
)
def test_what_a_site_cannot_support_is_refused_before_any_download(
    site, proxy, missing_feature, values, expected_message
):
    if missing_feature == "setuid":
        use_runtime(site, "singularityce")
    directories = site.env["PATH"].split(":")
    condas = ["micromamba", "mamba", "conda"]
    site.env["PATH"] = ":".join(
        directory for directory in directories if not any(shutil.which(name, path=directory) for name in condas)
    )
    prefix = [*(LAST_NAMESPACE if missing_feature == "namespaces" else []), *UNPRIVILEGED]
    assert expected_message in site.eb_expecting_failure(
        write_pull_easyconfig(site, f"docker://127.0.0.1:{proxy.port}/base:1", **values), prefix=prefix
    )
    assert proxy.bytes_sent == 0


def test_a_wrong_digest_is_refused_at_once(site, proxy):
    message = site.eb_expecting_failure(
        write_pull_easyconfig(site, f"docker://127.0.0.1:{proxy.port}/base:1@{WRONG_DIGEST}")
    )
    assert "Check the name and digest" in message and "trying again" not in message
    assert list_cached_images(site) == []


def test_a_registry_that_is_down(site):
    message = site.eb_expecting_failure(write_pull_easyconfig(site, f"docker://127.0.0.1:{find_free_port()}/base:1"))
    assert "Check that the registry can be reached" in message and message.count("trying again") == 2
    assert list_cached_images(site) == []


def test_a_transient_failure_is_retried(site, proxy):
    proxy.is_down = True
    with start_eb(site, write_pull_easyconfig(site, f"docker://127.0.0.1:{proxy.port}/base:1"), "--fetch") as process:
        read_until(process, "trying again")
        proxy.is_down = False
        output = process.stdout.read()
    assert process.returncode == 0, output
    assert len(list_cached_images(site)) == 1


@pytest.mark.parametrize("signal_number", [pytest.param(signal.SIGTERM, marks=pytest.mark.long), signal.SIGKILL])
def test_killed_pull_leaves_no_partial_image(site, proxy, signal_number):
    easyconfig = write_pull_easyconfig(site, f"docker://127.0.0.1:{proxy.port}/base:1")
    proxy.resumed.clear()
    with start_eb(site, easyconfig, "--fetch") as process:
        assert proxy.stalled.wait(60)
        (scratch,) = site.path.glob("build/.*")
        assert scratch.stat().st_mode & 0o777 == 0o700
        os.killpg(process.pid, signal_number)
    assert not any(name.endswith(".sif") for name in list_cached_images(site))
    proxy.resumed.set()
    if signal_number == signal.SIGKILL:
        site.eb(easyconfig, "--fetch")
    assert len(list_cached_images(site)) == (signal_number == signal.SIGKILL) and not list(site.path.glob("build/.*"))


def test_two_installs_at_once_pull_once(site, proxy, tmp_path):
    other = Site(tmp_path / "other")
    other.env["EASYBUILD_SOURCEPATH"] = str(site.path / "sources")
    uri = f"docker://127.0.0.1:{proxy.port}/base:1"
    proxy.resumed.clear()
    with start_eb(site, write_pull_easyconfig(site, uri)) as first:
        assert proxy.stalled.wait(60)
        assert "already exists" in site.eb_expecting_failure(site.path / "PyTorch.eb")
        with start_eb(other, write_pull_easyconfig(other, uri)) as second:
            read_until(second, "waiting for another pull")
            proxy.resumed.set()
            outputs = first.stdout.read(), second.stdout.read()
    assert (first.returncode, second.returncode) == (0, 0), outputs
    assert len(list_cached_images(site)) == 1 and "pulling" not in outputs[1]


@pytest.mark.parametrize("directory", ["sources", pytest.param("build", marks=pytest.mark.long)])
def test_a_full_disk(site, proxy, directory):
    easyconfig = write_pull_easyconfig(site, f"docker://127.0.0.1:{proxy.port}/base:1")
    script = f"""
        mkdir -p sources build; mount -t tmpfs -o size=20m none {directory}
        ! eb {easyconfig} --fetch; echo LEFT $(find sources build -type f ! -name '*.lock')
    """
    result = run(["unshare", "-Urm", "bash", "-ec", script], env=site.env, cwd=site.path)
    assert "Free some space" in result.output and "Traceback" not in result.output
    assert result.stdout.endswith("LEFT\n")


def test_credentials_work_and_stay_out_of_the_logs(site, store, tmp_path):
    secret = "correct-horse-battery"
    (tmp_path / "htpasswd").write_bytes(b"site:" + bcrypt.hashpw(secret.encode(), bcrypt.gensalt(4)))
    with serve_registry(store, htpasswd=tmp_path / "htpasswd") as port:
        easyconfig = write_pull_easyconfig(site, f"docker://127.0.0.1:{port}/base:1")
        assert "registry login" in site.eb_expecting_failure(easyconfig)
        wrong = {"APPTAINER_DOCKER_USERNAME": "other", "APPTAINER_DOCKER_PASSWORD": secret}
        assert secret not in site.eb_expecting_failure(easyconfig, env=wrong)
        credentials = {"APPTAINER_DOCKER_USERNAME": "site", "APPTAINER_DOCKER_PASSWORD": secret}
        assert secret not in site.eb(easyconfig, "--debug", env=credentials).output
    assert run(["grep", "-rlF", "--exclude=*.sif", secret, site.path], check=False).stdout == ""


def test_an_oci_archive_and_its_digest(site, store, tmp_path):
    run(["tar", "-cf", tmp_path / "base.tar", "-C", store / "base", "blobs", "index.json", "oci-layout"])
    digest = (store / "base.digest").read_text()
    message = site.eb_expecting_failure(write_pull_easyconfig(site, f"oci-archive:{tmp_path}/base.tar@{WRONG_DIGEST}"))
    assert f"holds {digest}, but image_uri asks for {WRONG_DIGEST}" in message
    central = {"image_dirs": [str(tmp_path / "central")], "copy_image": False}
    site.eb(write_pull_easyconfig(site, f"oci-archive:{tmp_path}/base.tar@{digest}", **central), "--fetch")
    assert len(list(tmp_path.glob("central/*.sif"))) == 1 and list_cached_images(site) == []


def test_oras_pull_is_byte_identical(site, proxy):
    uri = f"oras://127.0.0.1:{proxy.port}/sif:1"
    run(["apptainer", "push", "--no-https", images.get_sif("system"), uri])
    site.eb(write_pull_easyconfig(site, uri), "--fetch")
    run(["cmp", images.get_sif("system"), next(site.path.glob("sources/p/PyTorch/*.sif"))])


def test_a_pull_on_a_file_system_without_locks(site, proxy):
    no_locks = [sys.executable, REPO / "tests/support/lock_faults.py", "absent"]
    site.eb("--fetch", write_pull_easyconfig(site, f"docker://127.0.0.1:{proxy.port}/base:1"), prefix=no_locks)
    assert len(list_cached_images(site)) == 1
