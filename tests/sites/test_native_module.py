"""A wheel cell and PyTorch-tools on NFS: a user's pip, and a rebuild under a running job."""

from sites import node, software
from support import native, run, toolchain, wheels

# The node's own Python has no pip, and does not read EBPYTHONPREFIXES.
PYTHON_MODULE = """
setenv("EBROOTPYTHON", "{root}")
setenv("EBVERSIONPYTHON", "3.11.3")
prepend_path("PATH", "{root}/bin")
"""
COMMON = "homepage = 'https://pytorch.org/'\ndescription = 'A test.'\ntoolchain = SYSTEM\nmoduleclass = 'ai'\n"
TOOLS = "easyblock = 'PyTorchTools'\nname = 'PyTorch-tools'\nversion = '1.0'\n"
CELL = """
easyblock = 'PyTorchBundle'
name = 'PyTorch'
version = '2.13.0'
dependencies = [('Python', '3.11.3'), ('PyTorch-tools', '1.0')]
exts_list = [('torch', '2.13.0+cpu', {'sources': ['torch-2.13.0+cpu-py3-none-any.whl']})]
modextrapaths = {'EBPYTHONPREFIXES': ''}
"""
JOB = """
import os, time, torch
open("ready", "w").close()
while "stop" not in os.listdir():
    time.sleep(3)
import mine, torch.late
print(os.environ["RANK"], torch.late.__file__.partition("/lib/")[0], mine.__version__)
"""
# A sanity check would start pip several more times, and the other tests cover it.
EB = "eb --rebuild --skip-sanity-check --disable-rpath --buildpath /var/tmp/build"


def write_inputs(directory, mounted_path):
    """`mounted_path` is where the node sees `directory`."""
    (directory / "modules/Python").mkdir(parents=True, exist_ok=True)
    if not (directory / "python").exists():
        run(["cp", "-a", toolchain.get_module_path().parent / "python", directory / "python"])
    (directory / "modules/Python/3.11.3.lua").write_text(PYTHON_MODULE.format(root=f"{mounted_path}/python"))
    native.write_stub_torch(directory)
    wheels.write_wheel(directory, "mine", "1.0", requires=["torch"])
    for name, text in {"tools.eb": COMMON + TOOLS, "cell.eb": COMMON + CELL, "job.py": JOB}.items():
        (directory / name).write_text(text)


def test_a_native_module_is_rebuilt_under_a_job():
    software.deploy_checkout()
    write_inputs(node.SHARED_DIRECTORY / "native", "/mnt/native")
    node.sh("rm -rf /srv/appl/native")
    eb = f"module use /mnt/native/modules; {EB} --prefix /appl/native"
    node.sh(f"{eb} /mnt/native/tools.eb /mnt/native/cell.eb", "installer")
    alice = software.User(
        "alice", software.Installation("native", runtime="", easyconfig="", torch_version="2.13.0+cpu")
    )
    env = {"MODULEPATH": "/mnt/native/modules"}
    script = """
        python -m pip -q install --no-index --find-links /mnt/native mine >&2
        submit --wrap 'srun conda-python-distributed /mnt/native/job.py'; await ready; echo $job
    """
    job_id = alice.get_output_lines(script, env=env)[-1]
    try:
        node.sh(f"{eb} /mnt/native/cell.eb", "installer")
    finally:
        node.sh(f"touch {alice.directory}/stop", "alice")
    code = 'import mine, torch; print(*(one.__file__.partition("/lib/")[0] for one in (torch, mine)))'
    revisions = "/appl/native/software/PyTorch/2.13.0/revisions"
    assert alice.get_output_lines(f"job={job_id}; finish; python -c '{code}'", env=env) == [
        f"0 {revisions}/1 1.0",
        f"{revisions}/2 {alice.directory}/packages/native/PyTorch/2.13.0/2.13.0+cpu-x86_64",
    ]
