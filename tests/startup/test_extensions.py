"""Extensions that torch compiles on demand, with the real torch's lock file."""

import pytest

pytestmark = pytest.mark.slow
# Runs the real load() with a fake compiler. test_compilers.py uses a real one.
LOAD_EXTENSION = """
import os, sys, time
from torch.utils import cpp_extension
from _ebtorch.startup import extensions

def build(build_directory, **_):
    print("building", flush=True)
    if os.fork() == 0:
        os.execvp("sleep", ["sleep", "4"])
    sys.argv[1:] == ["killed"] and os.kill(os.getpid(), 9)
    os.wait()
    open(f"{build_directory}/done", "a").close()

extensions.HEARTBEAT_SECONDS, extensions.STALE_LOCK_SECONDS = 0.1, 3
cpp_extension._write_ninja_file_and_build_library = build
cpp_extension._import_module_from_library = lambda name, path, _: print(os.listdir(path).count("done"), flush=True)
if sys.argv[1:] == ["three"]:
    children = [os.fork() or cpp_extension.load("small", [__file__]) or os._exit(0) for _ in range(3)]
    [os.waitpid(child, 0) for child in children]
else:
    cpp_extension.load("small", [__file__])
"""


def test_stale_build_lock_is_taken_over_but_a_live_one_is_not(installed, tmp_path):
    user = installed("real").create_user(tmp_path, TORCH_EXTENSIONS_DIR=str(tmp_path / "shared"))
    (tmp_path / "load.py").write_text(LOAD_EXTENSION)
    assert user.sh("python load.py killed", check=False).stdout == "building\n"
    (lock,) = tmp_path.glob("shared/torch-2.13.0+cpu-*/small/lock")
    assert user.get_output_lines("python load.py three", timeout=200) == ["building", "1", "1", "1"]
    assert not lock.exists()


def test_each_torch_build_has_its_own_extension_directory(installed, tmp_path):
    code = "import os; from _ebtorch.startup.extensions import set_extensions_directory; "
    code += "set_extensions_directory(); set_extensions_directory(); print(os.environ['TORCH_EXTENSIONS_DIR'])"
    users = [installed(layout).create_user(tmp_path) for layout in ("system", "real", "venv")]
    directories = {user.python(code, env={"TORCH_EXTENSIONS_DIR": "/named"}).stdout for user in users}
    assert len(directories) == 3
    assert all(path.startswith("/named/torch-2.") and path.count("/") == 2 for path in directories)
    assert "/node/extensions/torch-2.13.0+cpu-" in users[0].python(code).stdout
