"""The module file, under the real Lmod."""

import pytest

from support import images, wheels
from support.sites import SHOW_ENVIRONMENT

pytestmark = pytest.mark.slow


def test_module_sets_its_environment_variables(user):
    names = "SIF SIFPYTORCH RUNSCRIPTS RUNSCRIPTSPYTORCH CONTAINERROOT {APPTAINER,SINGULARITY}ENV_PREPEND_PATH"
    image, root = str(images.get_sif("system")), user.root
    expected = [image, image, *[f"{root}/runscripts"] * 2, str(root), *[f"{root}/bin:/runscripts"] * 2]
    assert user.get_output_lines(f"printenv {names}") == expected
    assert user.get_output_lines("echo ${PYTHONPATH-no} ${LD_LIBRARY_PATH-no}", env={"LD_LIBRARY_PATH": "/mine"}) == [
        "no /mine"
    ]


@pytest.mark.parametrize(
    "user_env",
    [{}, {"SINGULARITY_BIND": "/var/log/:/a"}, {"APPTAINER_BIND": "/var/log:/a", "APPTAINERENV_PREPEND_PATH": "/x"}],
)
def test_loading_adds_to_the_users_binds_and_unloading_restores_all(installed, tmp_path, user_env):
    user = installed("conda").create_user(tmp_path, **user_env)
    script = f"""
        {SHOW_ENVIRONMENT}
        show >before; module load PyTorch
        singularity exec --userns $SIF sh -c 'ls -d /a /runscripts 2>&- || :'
        EBTORCH_USER_DIR=/moved module unload PyTorch; show >after; diff before after
    """
    result = user.sh(script, load=False)
    assert result.stdout.split() == (["/a", "/runscripts"] if user_env else ["/runscripts"])
    assert "SINGULARITY" not in result.stderr


def test_help_lists_the_commands_and_packages(user):
    text = user.sh("module help PyTorch", load=False).output
    assert "Main packages: torch 2.13.0+cpu, numpy 1.0, accelerate 1.0" in text
    assert all(command in text for command in ("pip install", "start-shell", "make-squashfs", "singularity exec $SIF"))


def test_lumi_style_commands_import_torch_and_user_packages(any_user):
    wheels.write_wheel(any_user.home / "wheels", "extra", "1.0")
    script = """
        pip -q install extra; module load PyTorch
        singularity_exec $SIF python -c 'import extra, torch; print("a")'
        singularity_exec $SIFPYTORCH conda-python-simple -c 'import extra, torch; print("b")'
        singularity_exec $SIF /runscripts/conda-python-simple -c 'print("c")'
        singularity_exec $SIF bash -c '$WITH_CONDA; pip list' | grep -cE '^(extra|torch) '
    """
    assert any_user.get_output_lines(script) == ["a", "b", "c", "2"]


def test_other_images_keep_their_own_python(user):
    code = "python3 -c 'import sys; print(sys.executable)'"
    assert user.get_output_lines(f"singularity_exec {images.get_sif('bare')} {code}") == ["/usr/bin/python3"]


def test_other_images_keep_their_own_activation(installed, tmp_path):
    user = installed("conda").create_user(tmp_path)
    other = tmp_path / "other.def"
    other.write_text(
        f"Bootstrap: localimage\nFrom: {images.get_sif('bare')}\n%environment\nexport WITH_CONDA='echo own'\n"
    )
    user.sh("unshare -Urm apptainer build --mksquashfs-args '-comp lz4' other.sif other.def", load=False)
    assert user.get_output_lines("singularity_exec other.sif bash -c '$WITH_CONDA'") == ["own"]
