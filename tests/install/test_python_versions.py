"""The main path on each Python that an image or a node may have."""

import pytest

from support import WORK, images, install_tool, wheels
from support.sites import ALL_CHECKS

pytestmark = pytest.mark.slow
REPORT = """
import os, subprocess, sys, accelerate, inaddon, inlayer, mine, numpy
versions = [package.__version__ for package in (accelerate, inaddon, inlayer, mine, numpy)]
print(*versions, mine.__file__.split("/lib/")[0])
print(sys.executable, sys.base_prefix, os.path.basename(os.path.dirname(os.__file__)), flush=True)
if len(sys.argv) == 1:
    subprocess.run([sys.executable, __file__, "child"], check=True)
    subprocess.run(["git", "--version"], check=True)
"""
# Pairs of the image's and the node's Python version. None is the system's Python.
PAIRS = [
    ("3.15", None),
    *(pytest.param(version, None, marks=pytest.mark.long) for version in images.PYTHON_VERSIONS if version != "3.15"),
    *(pytest.param(image, node, marks=pytest.mark.long) for image in ("3.8", "3.15") for node in ("3.6", "3.15")),
]


@pytest.mark.parametrize(("version", "node_version"), PAIRS)
def test_layer_addon_pack_venv_and_host_program(site, tmp_path, version, node_version):
    node = {}
    if node_version:
        install_tool(f"need_conda_package python={node_version}")
        node = {"EBTORCH_HOST_PYTHON": str(WORK / f"python-{node_version}/bin/python")}
    site.env |= node | ALL_CHECKS
    # Each level shadows one package of the levels below it.
    for name, release, requires in [
        ("inlayer", "1", ["accelerate>=2"]),
        ("accelerate", "2", []),
        ("numpy", "2", []),
        ("inaddon", "1", ["inlayer", "numpy==3"]),
        ("numpy", "3", []),
    ]:
        wheels.write_wheel(site.path / "wheels", name, release, requires=requires)
    layer = {"pip_requirements": ["inlayer", "numpy==2"], "pip_wheel_dir": str(site.path / "wheels")}
    site.install(f"python-{version}", copy_image=False, **layer)
    site.eb(site.write_addon("Extra", ["inaddon"]))
    user = site.create_user(tmp_path / "home", **node)
    wheels.write_wheel(user.home / "wheels", "mine", "1", requires=["inaddon==4"])
    wheels.write_wheel(user.home / "wheels", "inaddon", "4")
    wheels.write_wheel(user.home / "wheels", "inlayer", "5")
    (user.home / "report.py").write_text(REPORT)
    # An interrupted uninstall leaves such a directory.
    (user.packages / f"lib/python{version}/site-packages/old-1.0.dist-info").mkdir(parents=True)

    def assert_report(script, inlayer, prefix, venv):
        result = user.sh(f"{{ {script}; }} >/dev/null; python{version} report.py", load="PyTorch Extra")
        *reports, git = result.stdout.splitlines()
        expected = [f"2 4 {inlayer} 1 3 {prefix}", f"{venv}/bin/python /opt/conda python{version}"]
        assert reports == expected * 2 and git.startswith("git version") and "Traceback" not in result.stderr

    assert_report("pip -q install mine", "1", user.packages, user.root)
    assert_report("make-squashfs", "1", "/ebtorch-user", user.root)
    venv = "python -m venv --system-site-packages --without-pip v; . v/bin/activate; python -m pip install inlayer==5"
    assert_report(venv, "5", "/ebtorch-user", user.home / "v")


def test_an_image_without_pip_and_ensurepip(site, tmp_path):
    site.env |= ALL_CHECKS
    site.install("without-pip", copy_image=False)
    wheels.write_wheel(site.path / "wheels", "inaddon", "1")
    site.eb(site.write_addon("Extra", ["inaddon"]))
    user = site.create_user(tmp_path / "home")
    wheels.write_wheel(user.home / "wheels", "mine", "1")
    listed = user.sh("pip -q install mine; list-packages").stdout.split()
    assert {"mine", "torch", "pip"} <= set(listed)
    script = "python -m venv v; v/bin/pip -q install mine; v/bin/python -c 'import mine; print(mine.__file__)'"
    assert user.sh(script).stdout.startswith(f"{user.home}/v/lib/")
    assert user.get_output_lines("python -c 'import inaddon; print(inaddon.__version__)'", load="PyTorch Extra") == [
        "1"
    ]
