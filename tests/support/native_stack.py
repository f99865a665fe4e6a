"""One matrix with a container cell and a wheel cell, their profile, and add-ons for both. All are stubs."""

import yaml

from . import OFFLINE, build_once, images, index, native, sources, wheels

WHEEL, CONTAINER = "PyTorch/2.13.0-foss-2023a-whl", "PyTorch/2.13.0-cpu"
PROFILE = {
    "multinode_env": {"NCCL_SOCKET_IFNAME": "hsn0"},
    "container_env": {"SITE": "ours"},
    "modextravars": {"EBTORCH_SRUN_OPTIONS": "--unbuffered"},
    "master_addr_suffix": "i",
    "optional_binds": ["/scratch"],
}


def fill_index(directory):
    native.write_stub_torch(directory, requires=["fsspec>=2026", "sympy>=1.13", "jinja2"])
    for name, version in ("fsspec", "2026.1"), ("sympy", "1.14.0"), ("filelock", "9.0"), ("tqdm", "9.0"):
        wheels.write_wheel(directory, name, version)
    wheels.write_wheel(directory, "trainer", "1.0", requires=["torch", "filelock", "tqdm"], scripts=["train"])
    sources.write_recording_sdist(directory, "built", requires=["trainer"])
    sources.add_build_tools(directory)
    return directory


def format_matrix(url, *, container=True):
    common = {"pytorch": "2.13.0", "accelerator": "cpu", "profile": "ours", "pip_index_url": f"{url}/simple"}
    image = {"sources": "system.sif", "image_dirs": str(images.get_sif("system").parent), "copy_image": False}
    builds = [common | {"toolchain": "foss/2023a", "wheels": "torch", "arch": "x86_64"}, common | image]
    for_both_kinds = {"version": "1", "when": {"kind": ["container", "wheel"]}}
    addons = [{"name": "Trainer", "pip_requirements": ["trainer"], **for_both_kinds}]
    addons.append({"name": "Built", "pip_requirements": ["built"], "needs": "Trainer", **for_both_kinds})
    return yaml.dump({"profiles": {"ours": PROFILE}, "builds": builds if container else builds[:1], "addons": addons})


def install_stack(site, **options):
    """Install the matrix in `site`, with no network access after `eb --fetch`."""
    with index.serve_directory(fill_index(site.path / "index")) as server:
        site.generate_from_matrix(format_matrix(server.url, **options))
        site.eb("--fetch", "--robot-paths=easyconfigs:", *site.path.glob("easyconfigs/*.eb"))
    site.ebtorch("status --easystack all.yaml")
    site.eb("--easystack", "all.yaml", prefix=OFFLINE)
    site.ebtorch("status --check")
    return site


def get_site(shared):
    return native.NativeSite(
        build_once(shared / "site-native", lambda directory: install_stack(native.NativeSite(directory)))
    )
