"""Rebuilding on NFS, while the module is in use on the same node."""

from concurrent.futures import ThreadPoolExecutor

from sites import node, software

REBUILDS = 5


def test_rebuilds_do_not_interrupt_users():
    installation = software.install_lumi_module()
    software.use_runtime("unprivileged")
    alice = software.User("alice", installation)
    job_id = alice.sh('submit --wrap "srun python $JOBS/spawning.py"; await ready; echo $job').stdout.strip()
    # Each iteration prints the current revision. The sleep leaves the emulator CPU time for eb.
    loop = """
        until [[ $stopping ]]; do
            [[ $(ls) == *stop* ]] && stopping=1
            module unload PyTorch; module load PyTorch
            python -c 'import torch.late'
            readlink $EBROOTPYTORCH/current
            sleep 5
        done"""
    with ThreadPoolExecutor() as pool:
        revisions = pool.submit(alice.get_output_lines, loop)
        try:
            installation.build(build_count=REBUILDS)
        finally:
            node.sh(f"touch {alice.directory}/stop", "alice")
    assert len(set(revisions.result())) == REBUILDS + 1
    child_outputs = alice.get_output_lines(f"job={job_id}; finish")
    assert len(child_outputs) > REBUILDS and set(child_outputs) == {"late"}
