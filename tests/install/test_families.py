"""Images like the catalogue's, each with a layer, and other releases of the runtimes."""

import pytest

from support import UNPRIVILEGED, WORK, images, wheels
from support.runtimes import use_runtime

pytestmark = pytest.mark.slow
IN_CI = ("ngc", "lumi-conda")
# Python's release, the entrypoint and the compilers.
EXPECTED_METADATA = {
    "pytorch-conda": ("3.9", [], []),
    "pytorch-system": ("3.11", [], []),
    "ngc": ("3.11", ["/opt/nvidia/nvidia_entrypoint.sh"], ["git", "nvcc"]),
    "rocm": ("3.8", [], ["git", "hipcc"]),
    "lumi-conda": ("3.13", [], ["hipcc"]),
    "lumi-venv": ("3.12", ["/opt/oci-entrypoint.sh"], []),
}


@pytest.fixture
def layer(tmp_path):
    """Parameters for a layer that adds one package, and shadows one of the image's with a newer release."""
    wheels.write_wheel(tmp_path / "wheels", "extra", "1.0", requires=["torch", "accelerate>=2"], scripts=["extra-tool"])
    wheels.write_wheel(tmp_path / "wheels", "accelerate", "2.0")
    return {"pip_requirements": ["extra"], "pip_wheel_dir": str(tmp_path / "wheels"), "copy_image": False}


def assert_works(site, tmp_path, image, **options):
    user = site.create_user(tmp_path / "home", PATH=site.env["PATH"])
    wheels.write_wheel(user.home / "wheels", "mine", "3.0", requires=["torch"])
    code = "import accelerate, mine, torch; print(accelerate.__version__, mine.__version__, torch.__version__)"
    result = user.sh(f"pip -q install mine; python -c '{code}'; extra-tool", **options)
    assert result.stdout.splitlines() == [f"2.0 3.0 {images.TORCH[image]['version']}", f"1.0 {site.root}/bin/python"]


@pytest.mark.parametrize(
    "family", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.long) for name in images.FAMILIES]
)
def test_each_family(site, layer, tmp_path, family):
    output = " ".join(site.eb(site.write_easyconfig(family, **layer)).output.split())
    metadata = site.manifest["facts"]
    release = metadata["python_version"].rpartition(".")[0]
    assert (release, metadata["entrypoint"], metadata["compilers"]) == EXPECTED_METADATA[family]
    assert "SET_BY_ENTRYPOINT" not in metadata["environment"] | metadata["activated"]
    assert output.count("conda_tools = ['gxx']") == 1
    assert ("has no nvcc" in output) == family.startswith("pytorch") and ("no hipcc" in output) == (
        family == "lumi-venv"
    )
    assert_works(site, tmp_path, family)


@pytest.mark.parametrize("runtime", ["apptainer-1.1", pytest.param("apptainer-1.4.2", marks=pytest.mark.long)])
def test_an_older_apptainer(site, layer, tmp_path, runtime):
    use_runtime(site, runtime)
    site.eb(site.write_easyconfig(**layer), prefix=UNPRIVILEGED)
    assert site.manifest["runtime"] == str(WORK / runtime / "bin/apptainer")
    assert_works(site, tmp_path, "system", prefix=UNPRIVILEGED)
