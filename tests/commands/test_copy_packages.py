"""copy-packages migrates a user's packages from one version of the module to another."""

import pytest

from support import index, run, wheels

pytestmark = pytest.mark.slow
SETUP_PY = "import setuptools; setuptools.setup(name='mine', version='1', py_modules=['mine'])"


@pytest.fixture
def old_user(user):
    wheels.write_wheel(user.home / "wheels", "extra", "1.0", requires=["torch", "needed"])
    for name, version in ("extra", "2.0"), ("needed", "1.0"), ("numpy", "2.0"):
        wheels.write_wheel(user.home / "wheels", name, version)
    return user


@pytest.fixture
def new_user(installed, old_user):
    """The same user, with another version of the module loaded."""
    return installed("pytorch-system").create_user(old_user.home)


@pytest.mark.parametrize(
    "pack_command", [":", pytest.param("make-squashfs", marks=pytest.mark.long)], ids=["unpacked", "packed"]
)
def test_packages_of_another_version_are_mentioned_once_and_copied(old_user, new_user, pack_command):
    (old_user.home / "project").mkdir()
    (old_user.home / "project/setup.py").write_text(SETUP_PY)
    (old_user.home / "project/mine.py").touch()
    old_user.sh(f"pip -q install extra==1.0 numpy==2.0; pip -q install --no-build-isolation -e project; {pack_command}")
    notice = "you have packages for PyTorch/2.13.0, and none for this version. 'copy-packages' installs them here."
    assert new_user.sh("python -c pass; python -c pass").stderr == f"PyTorch/2.10.0: {notice}\n"
    listing = ["extra==1.0", f"--editable file://{old_user.home}/project", "needed==1.0"]
    header = ["# base: PyTorch/2.13.0, revision 1", f"# built for: {old_user.site.manifest['build']}"]
    assert old_user.get_output_lines("copy-packages --export -") == header + listing
    code = "import extra, mine, numpy; print(extra.__version__, numpy.__version__, mine.__file__)"
    script = f"PIP_NO_BUILD_ISOLATION=0 copy-packages >&2; python -c '{code}'"
    assert new_user.get_output_lines(script) == [f"1.0 1.0 {old_user.home}/project/mine.py"]


def test_a_colleague_installs_from_an_export(old_user, tmp_path):
    old_user.sh("pip -q install extra==1.0; copy-packages --export list.txt")
    text = (old_user.home / "list.txt").read_text()
    colleague = old_user.site.create_user(tmp_path / "colleague", PIP_FIND_LINKS=str(old_user.home / "wheels"))
    (colleague.home / "list.txt").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    assert "found no packages in 9.9" in colleague.run_expecting_failure("copy-packages 9.9")
    lines = colleague.get_output_lines("copy-packages list.txt >&2; python -c 'import extra; print(extra.__version__)'")
    assert lines == ["1.0"]


def test_active_venv_of_another_version_is_rejected(old_user, new_user):
    old_user.sh("python -m venv --without-pip --system-site-packages v; . v/bin/activate; pip -q install extra==1.0")
    for command in "conda-python-distributed -V", "torchrun", "pip list", f"{new_user.root}/bin/python -V":
        message = new_user.run_expecting_failure(f". v/bin/activate; {command}")
        assert f"the active venv {old_user.home}/v belongs to the module in {old_user.root}" in message
    assert new_user.get_output_lines("copy-packages v >&2; python -c 'import extra; print(extra.__version__)'") == [
        "1.0"
    ]


def test_venv_remembers_its_user_directory(old_user, unbound_directory):
    old_user.sh(
        "pip -q install extra; python -m venv --system-site-packages v",
        env={"EBTORCH_USER_DIR": str(unbound_directory)},
    )
    path = run([old_user.home / "v/bin/python", "-c", "import extra; print(extra.__file__)"], env={}).stdout
    assert path.startswith(f"{unbound_directory}/PyTorch/2.13.0/")


def test_a_venv_gets_a_pip_where_the_image_has_no_ensurepip(old_user, new_user):
    script = "python -m venv v; v/bin/pip -q install needed; v/bin/python -m pip list --format=freeze; v/bin/pip -V"
    *packages, version = new_user.get_output_lines(script)
    assert [line.split("==")[0] for line in packages] == ["needed", "pip"] and f"{old_user.home}/v/" in version


def test_most_recently_modified_version_is_the_default_source(installed, old_user, new_user):
    for user, requirement in (old_user, "numpy==2.0"), (new_user, "extra==2.0"), (old_user, "extra==1.0"):
        user.sh(f"pip -q install {requirement}")
    assert "extra==1.0" in installed("venv").create_user(old_user.home).get_output_lines("copy-packages --export -")


def test_requirements_file_is_parsed_by_pip(old_user):
    (old_user.home / "lists").mkdir()
    (old_user.home / "lists/all.txt").write_text("-r base.txt\nneeded\n", encoding="utf-16")
    (old_user.home / "lists/base.txt").write_text("extra==1.0\n")
    old_user.sh("copy-packages lists/all.txt; python -c 'import extra, needed'")


def test_an_export_has_no_tokens(old_user):
    with index.serve_directory(old_user.home / "wheels") as server:
        old_user.sh(f"pip -q install {server.url}/files/needed-1.0-py3-none-any.whl")
    (direct_url,) = old_user.packages.glob("lib/*/site-packages/needed-*/direct_url.json")
    direct_url.write_text(
        direct_url.read_text().replace("/files/", "/t/secret-1/").replace(".whl", ".whl?token=secret-2")
    )
    result = old_user.sh("copy-packages --export list.txt; cat list.txt")
    assert "secret" not in result.output and "needed @ http" in result.stdout and "tokens" in result.stderr
