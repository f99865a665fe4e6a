"""Users' packages on NFS, with each runtime."""

from sites import node
from support import wheels

LIST_FILES = 'find $EBTORCH_USER_DIR -path "*/site-packages/first*" -printf "%M %g %P\\n" | sort'


def test_a_team_shares_packages_through_packing_and_unpacking(alice, bob):
    for name in "first", "second":
        wheels.write_wheel(node.SHARED_DIRECTORY / "wheels", name, "1.0", scripts=[name])
    team_directory = alice.directory.replace("/users/alice", "/project/team")
    env = {"EBTORCH_USER_DIR": team_directory, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/mnt/wheels"}

    before = alice.get_output_lines(
        f"mkdir $EBTORCH_USER_DIR; chmod g+rwxs $_; pip install -q first; {LIST_FILES}", env=env
    )
    assert {line.split()[0] for line in before} == {"drwxrwsr-x", "-rw-rw-r--"}
    # An empty queue does not free the unpacked copy.
    assert alice.get_output_lines(f"make-squashfs >&2; {LIST_FILES}", env=env) == before
    assert alice.get_output_lines(f"make-squashfs --ignore-jobs >&2; {LIST_FILES}", env=env) == []

    script = """
        python -m venv --system-site-packages --without-pip venv
        . venv/bin/activate
        python -m pip install -q second
        python -c 'import first, second, torch; print(first.__file__, second.__file__, torch.__version__)'"""
    packed, in_venv, torch_version = bob.sh(script, env=env).stdout.split()
    assert not packed.startswith(team_directory) and f"{bob.directory}/venv/" in in_venv
    assert torch_version == bob.installation.torch_version

    *after, command_output = bob.get_output_lines(f"unmake-squashfs >&2; {LIST_FILES}; first", env=env)
    assert after == before
    assert command_output.startswith("1.0 ")
    assert {line.split()[1] for line in after} == {"team"}
