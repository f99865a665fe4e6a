"""lock and outdated against a real registry."""

import base64
import json

import bcrypt
import pytest

from ebtorch.lock.image_tags import Tag
from ebtorch.lock.registries import ImageReference
from support import publisher, wheels
from support.publisher import publish_image
from support.registry import find_free_port, serve_registry

pytestmark = pytest.mark.slow
CREDENTIALS = "ada:correct-horse-battery"


def format_entry(uri, extra_settings="", pytorch="2.9.1"):
    return f"  - {{pytorch: {pytorch}, accelerator: cuda/12.8, image_uri: 'docker://{uri}', {extra_settings}}}\n"


def read_locked_digests(maintainer):
    modules = json.loads((maintainer.directory / "ebtorch.lock.json").read_text())["modules"]
    return [digest for module in modules.values() for digest in module["images"].values()]


def get_updates(maintainer, **options):
    return json.loads(maintainer.run("outdated", "--json", **options).out)["modules"]


def append_suggested_entries(maintainer):
    """Append the entries that `outdated` suggests to the matrix, and return the new cells' names."""
    before = maintainer.list_cells((maintainer.directory / "ebtorch.yaml").read_text().removeprefix("format: 1\n"))
    lines = maintainer.run("outdated").out.partition("'builds':\n")[2]
    text = (maintainer.directory / "ebtorch.yaml").read_text().removeprefix("format: 1\n") + lines
    maintainer.generate(text)
    return sorted(maintainer.list_cells(text).keys() - before.keys())


@pytest.fixture
def gateway(tmp_path, port, monkeypatch):
    with publisher.serve_gateway(tmp_path) as gateway:
        for name, value in gateway.registry_settings.items():
            monkeypatch.setenv(name, value)
        with serve_registry(tmp_path / "storage") as gateway.target:
            yield gateway


def test_locking_again_changes_only_what_was_requested(maintainer, port):
    first = [publish_image(port, "a:1", arches=["amd64", "arm64"]), publish_image(port, "b:1")]
    text = "builds:\n" + format_entry(f"127.0.0.1:{port}/a:1", pytorch="2.8.0") + format_entry(f"127.0.0.1:{port}/b:1")
    maintainer.write_matrix(text)
    maintainer.run("lock")
    assert (
        read_locked_digests(maintainer) == first and "Found nothing newer." in maintainer.run("outdated", "--check").out
    )

    second = [publish_image(port, "a:1", FIX="1"), publish_image(port, "b:1", FIX="2")]
    assert "is unchanged" in maintainer.run("lock").out
    assert [module["moved"][0]["now"] for module in get_updates(maintainer)] == second
    assert (
        "ebtorch lock --upgrade-images PyTorch/2.9.1-cuda-12.8" in maintainer.run("outdated", "--check", status=1).out
    )
    maintainer.run("lock", "--upgrade-images", "2.9.1-cuda-12.8")
    assert read_locked_digests(maintainer) == [first[0], second[1]]
    maintainer.run("generate")
    assert maintainer.read_easyconfig("2.8.0-cuda-12.8")["image_uri"] == f"docker://127.0.0.1:{port}/a:1@{first[0]}"

    assert "is out of date, because its image_uri changed" in maintainer.generate_expecting_failure(
        text.replace("/a:1", "/a:2")
    )
    assert "lacks the image or packages of PyTorch/2.7.1" in maintainer.generate(text.replace("2.8.0", "2.7.1")).err
    assert "PyTorch/2.8.0-cuda-12.8: removed" in maintainer.run("lock").out
    assert read_locked_digests(maintainer) == second


def test_tokens_pages_and_rate_limits(maintainer, port, gateway):
    tags = ["2.8.0-cuda12.8-cudnn9-runtime", "2.9.1-cuda12.8-cudnn9-runtime", "2.10.0-cuda12.8-cudnn9-runtime"]
    tags += ["2.11.0-cuda13.0-cudnn9-runtime", "2.12.0-cuda12.8-cudnn9-devel", "latest"]
    digests = [publish_image(port, f"pytorch/pytorch:{tag}", TAG=tag) for tag in tags]
    maintainer.write_matrix(
        "builds:\n" + format_entry(f"{gateway.host}/pytorch/pytorch:{tags[1]}", "binds: [/data], short_name: true")
    )
    gateway.retry_delays, gateway.token_use_limit = [1], 2
    maintainer.run("lock")
    assert read_locked_digests(maintainer) == [digests[1]]
    assert [uri.rpartition(":")[2] for uri in get_updates(maintainer)[0]["newer_tags"]] == [tags[3], tags[2]]
    # Docker Hub counts each GET of a manifest against its limit.
    assert not [request for request in gateway.requests if request.startswith("GET") and "/manifests/" in request]

    gateway.retry_delays = [21600]
    assert "rate limit. Try again in 21600 s" in maintainer.run("lock", "--upgrade", status=2).err
    assert read_locked_digests(maintainer) == [digests[1]]
    assert append_suggested_entries(maintainer) == ["2.10.0-cuda-12.8", "2.11.0-cuda-13.0"]
    assert maintainer.read_easyconfig("2.11.0-cuda-13.0")["binds"] == ["/data"]
    assert "Found nothing newer." in maintainer.run("outdated").out


@pytest.mark.parametrize("kind", ["bearer", "basic"])
def test_runtime_credentials_are_used_and_never_printed(maintainer, port, tmp_path, monkeypatch, request, kind):
    digest, (user, password) = publish_image(port, "private:1"), CREDENTIALS.split(":")
    htpasswd = maintainer.write("htpasswd", f"{user}:{bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()}")
    with serve_registry(tmp_path / "storage", htpasswd=htpasswd) as authenticated_port:
        host = f"127.0.0.1:{authenticated_port}"
        if kind == "bearer":
            gateway = request.getfixturevalue("gateway")
            gateway.credentials, host = CREDENTIALS, gateway.host
        maintainer.write_matrix("builds:\n" + format_entry(f"{host}/private:1"))
        # By default, requests would send this instead of the credentials and the token.
        maintainer.write("site/.netrc", "machine 127.0.0.1 login bob password other\n")
        results = [maintainer.run("lock", status=2)]
        encoded = base64.b64encode(CREDENTIALS.encode()).decode()
        maintainer.write("site/.apptainer/docker-config.json", json.dumps({"auths": {host: {"auth": encoded}}}))
        results += [maintainer.run("lock"), maintainer.run("outdated")]
        monkeypatch.setenv("SINGULARITY_DOCKER_USERNAME", user)
        monkeypatch.setenv("SINGULARITY_DOCKER_PASSWORD", "wrong-horse")
        results.append(maintainer.run("outdated", status=2))
    assert all("apptainer registry login" in results[index].err for index in (0, 3))
    output = repr(results) + (tmp_path / "ebtorch.lock.json").read_text()
    assert read_locked_digests(maintainer) == [digest] and "horse" not in output and encoded not in output


def test_unreachable_registry_fails_only_its_own_entries(maintainer, port):
    digest, unreachable_host = publish_image(port, "a:1"), f"127.0.0.1:{find_free_port()}"
    entries = format_entry(f"{unreachable_host}/a:1", pytorch="2.7.1") + format_entry(
        f"127.0.0.1:{port}/a:typo", pytorch="2.8.0"
    )
    maintainer.write_matrix(f"builds:\n{entries}" + format_entry(f"127.0.0.1:{port}/a:1"))
    errors = maintainer.run("lock", status=2).err
    assert (
        f"ebtorch.yaml:3: PyTorch/2.7.1-cuda-12.8: {unreachable_host} cannot be reached (Connection refused)" in errors
    )
    assert "(image a:typo) answers 404" in errors and read_locked_digests(maintainer) == [digest]
    publish_image(port, "a:2")
    assert [(len(m["errors"]), len(m["newer_tags"])) for m in get_updates(maintainer, status=2)] == [
        (1, 0),
        (0, 0),
        (0, 1),
    ]


def test_plain_http_needs_the_runtimes_setting(maintainer, port, monkeypatch):
    """127.1 is the same loopback address, under a name that is not trusted by itself."""
    publish_image(port, "a:1")
    monkeypatch.setenv("no_proxy", "*")
    maintainer.write_matrix("builds:\n" + format_entry(f"127.1:{port}/a:1"))
    assert "set APPTAINER_NO_HTTPS=1" in maintainer.run("lock", status=2).err
    monkeypatch.setenv("APPTAINER_NOHTTPS", "true")
    maintainer.run("lock")


def test_ngc_entries_take_their_versions_from_the_image(maintainer, port):
    old = publish_image(port, "nvidia/pytorch:24.02-py3")
    moved = publish_image(port, "nvidia/pytorch:24.02-py3", FIX="1")
    versions = {"PYTORCH_VERSION": "2.4.0a0+f70bd71a48", "CUDA_VERSION": "12.5.0"}
    new = publish_image(port, "nvidia/pytorch:24.06-py3", arches=["amd64", "arm64"], **versions)
    publish_image(port, "nvidia/pytorch:24.07-py3-igpu")
    name = f"127.0.0.1:{port}/nvidia/pytorch"
    maintainer.write_matrix("builds:\n" + format_entry(f"{name}:24.02-py3@{old}", "suffix: -ngc-24.02", "2.3.0"))
    before = maintainer.read_files()
    assert f"image_uri: docker://{name}:24.02-py3@{moved}\n" in maintainer.run("outdated").out
    assert maintainer.read_files() == before and append_suggested_entries(maintainer) == ["2.4.0-cuda-12.5-ngc-24.06"]
    assert maintainer.read_easyconfig("2.4.0-cuda-12.5-ngc-24.06")["image_uri"] == f"docker://{name}:24.06-py3@{new}"


def test_newer_torch_in_an_entrys_index(maintainer, indexes):
    pytorch, pypi = indexes
    for version in "2.2.2+rocm5.6", "2.99.0+rocm5.6", "3.0.0rc1+rocm5.6":
        wheels.write_stub_torch(pytorch.directory, version)
    wheels.write_stub_torch(pytorch.directory, "4.0.0").rename(
        pytorch.directory / "torch-4.0.0-cp313-cp313-linux_x86_64.whl"
    )
    (pytorch.directory / "login").write_text(CREDENTIALS)
    private = pytorch.index_url.replace("//", f"//{CREDENTIALS}@")
    maintainer.write_matrix(f"""
        builds:
          - {{pytorch: 2.2.0, accelerator: rocm/5.6, python: 3.10, sources: base.sif, image_dirs: /images,
             wheels: [torch, torchvision], torch_index_url: "{private}", pip_index_url: "{pypi.index_url}"}}
    """)
    result = maintainer.run("outdated")
    assert "Newer torch: 2.99.0, 2.2.2\n" in result.out and "horse" not in result.out + result.err
    assert append_suggested_entries(maintainer) == ["2.99.0-rocm-5.6-python-3.10"]
    assert maintainer.read_easyconfig("2.99.0-rocm-5.6-python-3.10")["pip_requirements"] == [
        "torch==2.99.0",
        "torchvision",
    ]


def test_families_of_real_tags():
    rocm = [
        "rocm7.14.1_ubuntu24.04_py3.12_pytorch_release_2.12.0",
        "rocm7.2_ubuntu24.04_py3.12_pytorch_release_2.10.0",
        "rocm7.2.4_ubuntu24.04_py3.12_pytorch_release_2.9.1",
        "rocm6.1.2_ubuntu20.04_py3.9_pytorch_release-2.1.2",
        "rocm6.1_ubuntu22.04_py3.10_pytorch_2.1.2",
    ]
    python = ["3.12-bookworm", "3.10-bookworm", "3.12.8-bookworm", "3.12-slim-bookworm", "3-bookworm"]
    assert [tag.text for tag in Tag(rocm[-1]).select_newer(sorted(rocm + python))] == rocm[:-1]
    assert Tag(rocm[1]).versions == {"pytorch": "2.10.0", "rocm": "7.2", "python": "3.12"}
    assert [tag.text for tag in Tag(python[1]).select_newer(rocm + python)] == python[:1]


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("docker://python:3.12", ("registry-1.docker.io", "library/python", "3.12")),
        ("docker://docker.io/rocm/pytorch", ("registry-1.docker.io", "rocm/pytorch", "latest")),
        ("docker://pytorch/pytorch@sha256:" + "0" * 64, ("registry-1.docker.io", "pytorch/pytorch", "")),
        ("oras://localhost/a/b/c:1", ("localhost", "a/b/c", "1")),
    ],
)
def test_uris_are_parsed_as_the_runtime_parses_them(uri, expected):
    image = ImageReference.from_uri(uri)
    assert (image.host, image.repository, image.tag) == expected
