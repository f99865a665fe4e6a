"""Count the requests to NFS for a cold `import torch` in 4 ranks, with the module and with a venv of its files."""

import collections
import shutil

import pytest

from sites import node, software
from support import WORK, build_once, images, run

SRUN_TEMPLATE = "srun --ntasks=4 --overcommit {} -c 'import torch; print(torch.__file__)'"


def make_disk(directory):
    """Build a disk with the real image and a venv of its packages. Copying them on the node would be too slow."""
    tree = directory / "tree"
    (packages,) = (WORK / "rootfs").glob("usr/local/lib/python3*/dist-packages")
    shutil.copytree(packages, tree / "venv/lib" / packages.parent.name / "site-packages")
    (tree / "venv/pyvenv.cfg").write_text("home = /usr/bin\n")
    (tree / "venv/bin").mkdir()
    (tree / "venv/bin/python").symlink_to("/usr/bin/python3")
    shutil.copy(images.REAL, tree)
    run(["/sbin/mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", tree, directory / "real.ext4", "3G"])
    shutil.rmtree(tree)


@pytest.fixture
def real_files():
    """Export the disk as /real, with NFS's default options."""
    disk = build_once(node.SYSTEM_DIRECTORY / f"real-{images.REAL.stat().st_mtime_ns}", make_disk) / "real.ext4"
    node.sh(f"""
        mkdir -p /real /srv/real
        mount -o loop,ro {node.share_file(disk)} /srv/real
        exportfs -o ro,root_squash,no_subtree_check node:/srv/real
        mount -t nfs node:/srv/real /real""")
    yield
    node.sh("umount --lazy /real; exportfs -u node:/srv/real; umount --lazy /srv/real")


def read_nfs_counters():
    """Return the calls by operation. The total is the RPC count, because nfsstat omits NFS 4.2's READ_PLUS."""
    output = node.sh("grep ^rpc /proc/net/rpc/nfs; nfsstat --client --nfs -4 --list").stdout
    calls, *lines = (line.split() for line in output.splitlines())
    counters = collections.Counter({fields[3].rstrip(":"): int(fields[4]) for fields in lines if len(fields) == 5})
    counters["reads and other unlisted"], counters["total"] = int(calls[1]) - counters["total"], int(calls[1])
    return counters


def count_requests(user, python, expected_prefix):
    """Return the NFS client's count of each operation for one start with cold caches."""
    software.end_sessions()
    node.sh("sync; echo 3 >/proc/sys/vm/drop_caches")
    before = read_nfs_counters()
    torch_paths = user.get_output_lines(SRUN_TEMPLATE.format(python))
    assert len(torch_paths) == 4 and all(path.startswith(expected_prefix) for path in torch_paths)
    return read_nfs_counters() - before


def test_count_requests(real_files, capsys):
    image_parameters = {"version": "2.13.0", "accelerator": "cpu"}
    alice = software.User(
        "alice",
        software.install_from_sif("real", "lumi", f"/real/{images.REAL.name}", "2.13.0+cpu", **image_parameters),
    )
    software.use_runtime("lumi")
    # The venv's Python and its standard library are not on NFS, as a system's are not.
    apptainer_exec = f"env -i /usr/bin/apptainer --silent exec --bind /real {node.share_file(images.get_sif('bare'))}"
    results = {"venv": count_requests(alice, f"{apptainer_exec} /real/venv/bin/python", "/real/venv/")}
    for runtime in "lumi", "unprivileged":
        software.use_runtime(runtime)
        results[f"module, {runtime}"] = count_requests(alice, "python", "/usr/local/")
    with capsys.disabled():
        print("\n" + node.sh("findmnt --noheadings --output OPTIONS /real").stdout)
        for name, counters in results.items():
            print(
                f"{name}: {counters['total'] / results['venv']['total']:.3f} of the venv's requests; {dict(counters)}"
            )
