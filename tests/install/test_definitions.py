"""Images that are built from definition files."""

import shutil

import pytest

from support import UNPRIVILEGED, WORK, images
from support.runtimes import use_runtime

pytestmark = pytest.mark.slow
POST = "tr a-z A-Z </opt/plugin.txt >/opt/built"
# SingularityCE 3.11 and later build with proot when given no --fakeroot. No such release is available to the tests, so
# Apptainer runs that build. The real SingularityCE 3.9 does the rest, including rejecting --fakeroot.
WITH_PROOT = """#!/bin/bash
if [[ $1 == build && $* != *--help* && $* != *--fakeroot* ]] && type -P proot >/dev/null; then
    PATH={apptainer}:$PATH exec apptainer "$@"
fi
exec {singularity} "$@"
"""


def write_definition(site, post, sources=("image.sif", "image.def", "plugin.txt")):
    """The base image is a source, and has the name that the built one gets."""
    (site.path / "plugin.txt").write_text("from the sources\n")
    (site.path / "image.sif").unlink(missing_ok=True)
    (site.path / "image.sif").symlink_to(images.get_sif("system"))
    text = f"Bootstrap: localimage\nFrom: image.sif\n%files\nplugin.txt /opt/\n%post\n{post}\n"
    (site.path / "image.def").write_text(text + '%runscript\nexport FROM_RUNSCRIPT=yes\nexec "$@"\n')
    return site.write_easyconfig(None, sources=list(sources))


def test_a_definition_file_builds_on_a_source_without_root(site, tmp_path):
    before = images.get_sif("system").stat().st_mtime_ns
    site.eb(write_definition(site, POST), prefix=UNPRIVILEGED)
    assert site.create_user(tmp_path / "home").get_output_lines("start-shell -c 'cat /opt/built'") == [
        "FROM THE SOURCES"
    ]
    assert site.manifest["facts"]["entrypoint"] == ["/.singularity.d/runscript"]
    assert images.get_sif("system").stat().st_mtime_ns == before


def test_build_error_is_reported_and_not_attributed_to_site_policy(site):
    post = "set +x; echo 'E: Operation not permitted'; seq 100 130; false"
    message = site.eb_expecting_failure(write_definition(site, post, sources=["image.def", "image.sif", "plugin.txt"]))
    assert "Building image.def failed: E: Operation not permitted" in message


@pytest.mark.long
def test_singularity_ce_without_fakeroot_needs_proot(site, tmp_path):
    use_runtime(site, "singularityce")
    easyconfig = write_definition(site, POST)
    message = site.eb_expecting_failure(easyconfig, prefix=UNPRIVILEGED)
    assert "This site does not let you build images" in message and "proot on PATH" in message

    directory = tmp_path / "bin"
    directory.mkdir()
    real_runtimes = {
        "apptainer": shutil.which("apptainer").rpartition("/")[0],
        "singularity": WORK / "singularityce/bin/singularity",
    }
    for name, text in ("singularity", WITH_PROOT.format(**real_runtimes)), ("proot", "#!/bin/sh\n"):
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    site.env["PATH"] = f"{directory}:{site.env['PATH']}"
    assert "Build complete" in site.eb(easyconfig, "--stop=configure", prefix=UNPRIVILEGED).output
