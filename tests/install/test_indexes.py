"""pip layers from an index like PyTorch's beside one like PyPI, and the credentials that an index may need."""

import hashlib
import shutil

import pytest

from support import OFFLINE, UNPRIVILEGED, WORK, images, index, native, run, sources, wheels

pytestmark = pytest.mark.slow
ROCM = images.LAYOUTS["conda"]
VERSIONS = """python -c 'from importlib.metadata import version
import pytorch_triton_rocm
print(*map(version, "torch torchvision pytorch_triton_rocm typing_extensions jinja2 numpy".split()))'"""


@pytest.fixture
def indexes(site, tmp_path):
    """PyTorch's index, and PyPI, which is the site's default index."""
    wheels.fill_indexes(tmp_path / "pytorch", tmp_path / "pypi")
    with index.serve_directory(tmp_path / "pytorch") as pytorch, index.serve_directory(tmp_path / "pypi") as pypi:
        site.env = {name: value for name, value in site.env.items() if not name.startswith("PIP_")}
        site.env["PIP_INDEX_URL"] = f"{pypi.url}/simple"
        yield pytorch, pypi


def test_the_shipped_rocm_easyconfig(site, indexes, tmp_path):
    """Its base image and its indexes are replaced by local equivalents, with a stub torch."""
    redirect = [f"image_uri=oci-archive:{images.get_oci_archive()}", f"torch_index_url={indexes[0].url}/whl/rocm5.6"]
    redirect.append(f"pip_index_url={indexes[1].url}/simple")
    site.eb("PyTorch-2.2.0-rocm.eb", *(f"--try-amend={setting}" for setting in redirect), prefix=UNPRIVILEGED)
    user = site.create_user(tmp_path / "home")
    assert user.get_output_lines(f"{VERSIONS}; pip --version | cut -d' ' -f2; module load PyTorch/2.2.0-rocm") == [
        "2.2.0+rocm5.6 0.17.0+rocm5.6 2.2.0 4.9.0 3.1.3 1.26.4",
        "23.0.1",
    ]
    assert "Slingshot" in user.sh("module help PyTorch").output


@pytest.mark.long
def test_an_old_pip_with_pytorchs_index_alone_and_a_token(site, indexes, tmp_path):
    """pip 23.0.1 by itself fails here on the names typing_extensions and Jinja2."""
    pytorch, token = indexes[0], "correct-horse-battery"
    (pytorch.directory / "login").write_text(f"site:{token}")
    url = f"{pytorch.url}/whl/rocm5.6".replace("//", f"//site:{token}@")
    easyconfig = site.write_easyconfig(
        "python", **ROCM, pip_requirements=["torchvision"], pip_index_url=url, copy_image=False
    )
    parts = easyconfig.read_text().replace(f"'http://site:{token}@", "'http://site:' + local_token + '@")
    easyconfig.write_text(f"local_token = {token!r}\n{parts}")
    site.env["PIP_EXTRA_INDEX_URL"] = url
    output = site.eb(easyconfig, "--debug", "--read-only-installdir", prefix=UNPRIVILEGED).output
    assert site.create_user(tmp_path / "home").get_output_lines(VERSIONS) == [
        "2.2.0+rocm5.6 0.17.0+rocm5.6 2.2.0 4.8.0 3.1.2 1.26.3"
    ]

    assert token not in output
    run(["unsquashfs", "-d", site.path / "unpacked", site.root / "layer.sqsh"])
    assert run(["grep", "-rlF", token, site.path], check=False).stdout == f"{easyconfig}\n"
    archive_directory = site.root / "easybuild"
    assert (
        archive_directory.stat().st_mode & 0o777 == 0o555
        and "local_token = '****'" in next(archive_directory.glob("*.eb")).read_text()
    )


def test_each_project_comes_from_its_index_and_the_saved_requirements_reproduce_that(site, indexes, tmp_path):
    """With the newest pip. torch is not listed: a package that only PyPI has requires it."""
    pytorch, pypi = indexes
    newest = {**ROCM, "copy_image": False, "pip_env": {"EBTORCH_REPLACE_TORCH": "1"}}
    requirements = ["lightning", "torchvision"]
    site.install("lumi-conda", pip_requirements=requirements, torch_index_url=f"{pytorch.url}/whl/rocm5.6/", **newest)
    user, expected = site.create_user(tmp_path / "home"), ["2.2.0+rocm5.6 0.17.0+rocm5.6 2.2.0 4.9.0 3.1.3 1.0"]
    assert user.get_output_lines(VERSIONS) == expected
    assert {name.split("-")[0] for name in pytorch.downloads} == {"torch", "torchvision", "pytorch_triton_rocm"}
    assert {name.split("-")[0] for name in pypi.downloads} == {"lightning", "typing_extensions", "Jinja2"}

    shutil.copy(site.root / "requirements.txt", site.path)
    wheels.write_wheel(pypi.directory, "typing_extensions", "5.0")
    site.install("lumi-conda", "--rebuild", pip_requirements_file="requirements.txt", **newest)
    assert user.get_output_lines(VERSIONS) == expected
    assert f"torch @ {pytorch.url}/files/torch-2.2.0%2Brocm5.6-" in (site.root / "requirements.txt").read_text()


def test_torch_never_falls_back_to_the_default_index(site, indexes):
    pytorch, pypi = indexes
    (pytorch.directory / "login").write_text("site:correct-horse-battery")
    url = f"{pytorch.url}/whl/rocm5.6".replace("//", "//site:correct-horse-battery@")
    message = site.eb_expecting_failure(
        site.write_easyconfig("bare", pip_requirements=["torch==2.13.0"], torch_index_url=url)
    )
    assert "(from versions: 2.2.0+rocm5.6)" in message and "correct-horse" not in message
    assert pypi.downloads == []


def test_locked_sdist_is_built_with_no_network(site, tmp_path):
    """ROCm's own package exists only as an sdist, and the locks of 0.3.0 include setuptools for it."""
    served = tmp_path / "served"
    for name in "rocm", "older-name":
        setup = f"import setuptools; setuptools.setup(name={name!r}, version='7.14.0', py_modules=[{name[:4]!r}])"
        files = {"setup.py": setup, f"{name[:4]}.py": "", "pyproject.toml": '[build-system]\nrequires = ["setuptools"]'}
        sources.write_sdist(served / name, name, "7.14.0", files)
    shutil.copy(next(WORK.glob("wheels/setuptools-*.whl")), served / "rocm")
    with native.serve_directory_listings(served) as url:
        urls = [
            f"{url}/{path.relative_to(served)}#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}"
            for path in served.glob("*/*")
        ]
        easyconfig = site.write_easyconfig(pip_requirements=["rocm", "older-name"], pip_wheels=urls, copy_image=False)
        site.eb(easyconfig, "--fetch")
    site.eb(easyconfig, prefix=OFFLINE)
    assert site.create_user(tmp_path / "home").get_output_lines("python -c 'import rocm, olde; print(1)'") == ["1"]
    assert f"rocm @ {url}/rocm/rocm-7.14.0.tar.gz#sha256=" in (site.root / "requirements.txt").read_text()
