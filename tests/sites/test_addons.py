"""Two add-ons, built and used under a setuid runtime."""

from sites import node, software
from support import wheels
from support.sites import Site


def test_two_addons_load_together():
    installation = software.install_lumi_module()
    software.use_runtime("setuid")
    site, names = Site(node.SHARED_DIRECTORY / "addons"), ["first", "second"]
    for name in names:
        wheels.write_wheel(site.path / "wheels", name, "1.0", requires=["torch"], scripts=[name])
        site.write_addon(name, [name], on=[("PyTorch", "2.7.1")], pip_wheel_dir="/appl/wheels", compression="gzip")
    node.sh("cp -r /mnt/addons/wheels /srv/appl")
    path_options = f"--prefix /appl/{installation.name} --buildpath /var/tmp/build"
    node.sh(f"eb --rebuild --skip-sanity-check {path_options} /mnt/addons/*.eb", "installer")
    script = """
        module load first second
        python -c 'import first, second, torch; print(torch.__version__)'
        srun second
    """
    torch_version, command_output = software.User("alice", installation).get_output_lines(
        script, env={"EBTORCH_MOUNT": "runtime"}
    )
    assert torch_version == installation.torch_version and command_output.startswith("1.0 /appl/")
