import os
import time

import pytest
from easybuild.easyblocks.generic._ebtorch.model.manifest import serialize_manifest

from support.upkeep import make_manifest

MODULE = "PyTorch/2.9.1-cpu"


@pytest.fixture
def root(maintainer, fake_install):
    """Three revisions. The first was replaced 40 days ago."""
    maintainer.generate("builds: [{pytorch: [2.8.0, 2.9.1], accelerator: cpu, image_uri: 'docker://127.0.0.1:1/a:1'}]")
    for size in 2_000_000, 3_000_000, 0:
        root = fake_install(MODULE, size=size)
    os.utime(root / "revisions/1.replaced", (0, time.time() - 40 * 86400))
    return root


def test_lists_switches_and_prunes(maintainer, root, fake_install):
    def list_revisions(name=MODULE):
        return [" ".join(line.split()) for line in maintainer.run("revisions", name).out.splitlines()[2:]]

    assert list_revisions()[:2] == [
        "1 just now 0.5.0 2.0 MB replaced 40 days ago",
        "2 just now 0.5.0 3.0 MB replaced just now",
    ]
    assert list_revisions(root) == list_revisions() and list_revisions()[2].endswith(" current")

    maintainer.run("revisions", MODULE, "--switch", 2)
    assert (root / "layer.sqsh").stat().st_size == 3_000_000
    fake_install("PyTorch/2.8.0-cpu")
    assert "revision 1 stays, because jobs may use it" in maintainer.run("revisions", "--prune").out
    assert maintainer.run("revisions", "--prune", "--ignore-jobs").out.splitlines() == [
        "PyTorch/2.8.0-cpu: nothing has expired.",
        f"{MODULE}: removed revision 1 (2.0 MB).",
    ]
    maintainer.run("revisions", MODULE, "--prune", "--days", 0, "--ignore-jobs")
    assert list_revisions() == ["2 just now 0.5.0 3.0 MB current"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("PyTorch/2.9.1-cpv", f"Did you mean '{MODULE}'?"),
        (f"{MODULE} --switch 7", "has no revision 7. It has: 1, 2, 3"),
        ("--switch 1", "needs the name of a module"),
        (f"{MODULE} --days 1", "--days goes with --prune"),
        ("--prune --days -1", "0 or more"),
        ("--prune --days nan", "0 or more"),
        (f"site/software/{MODULE}/current --prune", "is one revision"),
    ],
)
def test_refuses_bad_input(maintainer, root, arguments, message):
    before = maintainer.read_files()
    assert message in maintainer.run("revisions", *arguments.split(), status=2).err
    assert maintainer.read_files() == before


def test_a_damaged_or_old_installation_does_not_stop_the_others(maintainer, root):
    maintainer.write("site/software/PyTorch/1.0/libexec/record.json", "{")
    maintainer.write(
        "site/software/PyTorch/2.0/libexec/record.json", serialize_manifest(make_manifest("PyTorch/2.0", root))
    )
    result = maintainer.run("revisions", "--prune", "--ignore-jobs", status=2)
    assert "PyTorch/1.0 holds no installation" in result.err
    assert "PyTorch/2.0 has no revisions yet" in result.out and "removed revision 1" in result.out
