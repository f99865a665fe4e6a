"""Venvs, remote processes, Jupyter kernels and exports keep the add-ons that were loaded."""

import json
import shutil

import pytest
from easybuild.easyblocks.generic._ebtorch.launcher.host import addons
from easybuild.easyblocks.generic._ebtorch.model import loaded

from support import launcher, pypi, run, stack, wheels
from support.stack import NEW, OLD, PRINT_IMPORTABLE

slow = pytest.mark.slow


@pytest.fixture
def user(shared, tmp_path):
    return stack.get_site(shared).create_user(tmp_path / "home")


def test_a_job_keeps_its_revisions_and_a_venv_follows_rebuilds(tmp_path):
    settings, root = launcher.make_settings(root="/base", build="b"), tmp_path / "Addon"
    for directory in "revisions/1", "revisions/2":
        (root / directory / "libexec").mkdir(parents=True)
        (root / directory / "libexec/addon.sh").write_text(
            "\n_ET_ADDON_BASE=/base\n_ET_ADDON_BUILD=b\n_ET_ADDON_AT=/at"
        )
    (root / "current").symlink_to("revisions/2")
    loaded_state = f"/base/revisions/4:/mine:{root}/revisions/1"
    (tmp_path / loaded.VENV_FILE).write_text(loaded_state + "\r\n")

    def resolve_addons(env, **fields):
        invocation = launcher.make_invocation(env=env, **fields)
        env = loaded.add_inherited_modules(invocation.env, settings.root)
        invocation = invocation.replace(env=loaded.add_venv_modules(env, settings.root, invocation.venv))
        addon_binds = addons.resolve_addons(settings, invocation)[2]
        revision_numbers = [bind.split(":")[0][-1] for bind in addon_binds[:1]]
        return revision_numbers, invocation.getenv("EBTORCH_USER_DIR")

    assert resolve_addons({loaded.VARIABLE: loaded_state}) == (["1"], "/mine")
    assert resolve_addons("EBTORCH_USER_DIR=/now", venv=str(tmp_path)) == (["2"], "/now")
    assert resolve_addons({loaded.VARIABLE: loaded_state.replace("/base/", "/other/")}) == ([], "")


@slow
def test_a_venv_keeps_its_addons(user):
    # The venv's first use is by an editor, which has no module loaded.
    env = {"EBTORCH_USER_DIR": str(user.home / "project")}
    user.sh("module load Blas; python -m venv --without-pip --system-site-packages v", env=env)
    assert run([user.home / "v/bin/python", "-c", PRINT_IMPORTABLE], env={"HOME": str(user.home)}).output == "blas.\n"
    script = f"""
        start-shell -c 'v/bin/python -c "$0"' '{PRINT_IMPORTABLE}'
        ! singularity_exec $SIF v/bin/python -c '{PRINT_IMPORTABLE}'
        . v/bin/activate; conda-python-simple -c '{PRINT_IMPORTABLE}'
        singularity_exec $SIF python -c '{PRINT_IMPORTABLE}'
        module load Dnn; python -c '{PRINT_IMPORTABLE}'; deactivate
        python -m venv --without-pip --system-site-packages v; module purge; v/bin/python -c '{PRINT_IMPORTABLE}'
    """
    result = user.sh(script)
    assert result.stdout.splitlines() == ["blas.", "blas.", "blas.", "blas dnn.", "dnn."]
    assert result.stderr.count("this container lacks the add-on in") == 1
    assert user.get_output_lines("v/bin/python -c 'import site; print(site.USER_BASE)'") == [str(user.packages)]


@slow
def test_sys_executable_on_another_node_has_the_addons_and_packages(user):
    """DeepSpeed's runners export these variables in a command line, some without quotes."""
    wheels.write_wheel(user.home / "wheels", "mine", "1.0")
    code = """if True:
        import os, sys
        exports = [f"export {n}={v};" for n, v in os.environ.items() if n.startswith(("PYTHON", "NCCL"))]
        print(*exports, sys.executable)
    """
    script = f"module load Dnn Blas; pip -q install mine; python -c '{code}'"
    (command,) = user.get_output_lines(script, env={"EBTORCH_USER_DIR": str(user.home / "project")})
    remote_code = (
        "import sys, mine, blas, dnn; print(*(p.split('/')[2] for p in sys.path if p.startswith('/ebtorch-add')))"
    )
    env = {"HOME": str(user.home), "PATH": "/usr/bin:/bin", "EBTORCH_IDLE_SECONDS": "1"}
    assert run(["sh", "-c", f'{command} -c "{remote_code}"'], env=env).output == "Blas Dnn\n"


@slow
def test_shared_kernel_keeps_its_addons_when_the_server_has_other_modules(user, tmp_path):
    path = {"PYTHONPATH": str(pypi.install_packages("ipykernel"))}
    assert "needs ipykernel from the module" in user.run_expecting_failure("register-kernel --prefix site")
    script = "umask 077; module load Blas; register-kernel --prefix site --display-name 'For all'"
    user.sh(script, env={"EBTORCH_USER_DIR": str(tmp_path / "private"), **path})
    (kernel_file,) = user.home.glob("site/share/jupyter/kernels/*/kernel.json")
    kernel = json.loads(kernel_file.read_text())
    assert kernel["display_name"] == "For all" and list(kernel["env"]) == ["EBTORCH_ADDONS"]
    assert all(path.stat().st_mode & 0o004 for path in [user.home / "site", *(user.home / "site").rglob("*")])
    kernel_command = f'env EBTORCH_ADDONS={kernel["env"]["EBTORCH_ADDONS"]} {kernel["argv"][0]} -c "$0"'
    script = f"""
        module load Dnn; start-shell -c '{kernel_command}' '{PRINT_IMPORTABLE}'
        module purge; module load PyTorch/{OLD}; start-shell -c '{kernel_command}' '{PRINT_IMPORTABLE}'
    """
    assert user.site.create_user(tmp_path / "student").get_output_lines(script) == ["blas."] * 2


@slow
def test_venvs_with_the_same_name_get_separate_kernels(user):
    script = """
        for project in a b; do python -m venv --without-pip --system-site-packages $project/.venv; done
        for project in a b b a; do VIRTUAL_ENV=$PWD/$project/.venv register-kernel; done
    """
    user.sh(script, env={"PYTHONPATH": str(pypi.install_packages("ipykernel"))})
    kernels = [json.loads(path.read_text()) for path in user.home.glob(".local/share/jupyter/kernels/*/kernel.json")]
    assert sorted(kernel["argv"][0] for kernel in kernels) == [f"{user.home}/{name}/.venv/bin/python" for name in "ab"]
    assert len({kernel["display_name"] for kernel in kernels}) == 2


@slow
def test_export_lists_loaded_modules_and_import_reports_differences(user):
    wheels.write_wheel(user.home / "wheels", "mine", "1.0")
    text = user.sh("module load Dnn Blas; pip -q install mine; copy-packages --export - | tee list.txt").stdout
    assert text.splitlines() == [
        f"# base: PyTorch/{NEW}, revision 1",
        *(f"# add-on: {name}/1-PyTorch-{NEW}, revision 1" for name in ("Blas", "Dnn")),
        f"# built for: {user.site.manifest['build']}",
        "mine==1.0",
    ]
    shutil.rmtree(user.packages)
    assert "these packages" not in user.sh("module load Dnn Blas; copy-packages list.txt").stderr
    (user.home / "list.txt").write_bytes(("\ufeff" + text).replace("\n", "\r\n").encode())
    stderr = user.sh(f"module load PyTorch/{OLD} Blas; copy-packages list.txt; python -c 'import mine'").stderr
    assert [line.partition(" were used with ")[2] for line in stderr.splitlines() if "these packages" in line] == [
        f"PyTorch/{NEW}, revision 1, and you have PyTorch/{OLD}, revision 1.",
        f"Blas/1-PyTorch-{NEW}, revision 1, and you have Blas/1-PyTorch-{OLD}, revision 1.",
        f"the add-on Dnn/1-PyTorch-{NEW}, revision 1, which is not loaded.",
    ]
