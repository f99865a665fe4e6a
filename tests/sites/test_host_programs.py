"""Host programs that are called from a setuid runtime's container."""

from sites import node, software
from support import WORK, run, wait_until

PROGRAM = """
import os, subprocess, git
assert not os.path.exists("/usr/bin/git")
print(subprocess.check_output(["greet"], text=True), git.Repo().head.commit.summary)
"""
MODULE = """
setenv("EBROOTGREET", "/appl/greet")
prepend_path("PATH", "/appl/greet/bin")
prepend_path("LD_LIBRARY_PATH", "/appl/greet/lib")
"""


def install_greet():
    """Install a module whose program finds its library only through the module's LD_LIBRARY_PATH."""
    root = node.SHARED_DIRECTORY / "greet"
    for directory in "bin", "lib", "modules":
        (root / directory).mkdir(parents=True, exist_ok=True)
    library = '#include <stdio.h>\nvoid greet(void) { fputs("hello", stdout); }'
    run(["gcc", "-xc", "-", "-shared", "-fPIC", "-o", root / "lib/libgreet.so"], input=library)
    program = "void greet(void); int main(void) { greet(); }"
    run(["gcc", "-xc", "-", f"-L{root}/lib", "-lgreet", "-o", root / "bin/greet"], input=program)
    (root / "modules/greet.lua").write_text(MODULE)
    node.sh("cp -r /mnt/greet /srv/appl")


def test_another_modules_program_and_git_run_on_the_host():
    alice = software.User("alice", software.install_lumi_module())
    software.use_runtime("setuid")
    install_greet()
    libraries = ":".join(map(node.share_file, (WORK / "sites/gitpython").glob("*.whl")))
    script = f"""
        module use /appl/greet/modules; module load greet
        git init --quiet
        git -c user.name=Alice -c user.email=alice@node commit --quiet --allow-empty --message 'First commit'
        python -c '{PROGRAM}'"""
    result = alice.sh(script, env={"PYTHONPATH": libraries, "EBTORCH_DEBUG": "1"})
    assert result.stdout == "hello First commit\n"
    assert "the container was started for this command" in result.stderr


def test_daemon_can_run_host_programs_after_its_parent_has_exited():
    """An image that the kernel has mounted outlives the runtime."""
    alice = software.User("alice", software.install_lumi_module())
    software.use_runtime("lumi")
    daemon = "until [[ -e go ]]; do sleep 1; done; git init --quiet repository; echo $? >status"
    alice.sh(f"echo '{daemon}' >daemon; start-shell -c 'setsid bash daemon &>log </dev/null &'")
    script = "sleep 5; touch go; timeout 120 sh -c 'until test -s status; do sleep 1; done'; cat status log"
    assert alice.get_output_lines(f"{script}; ls -A repository") == ["0", ".git"]
    wait_until(lambda: not software.find_leaked_resources())
