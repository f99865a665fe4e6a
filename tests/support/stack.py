"""A site with two bases and their add-ons, whose names end in the base's version as the generator's do."""

from . import build_once, wheels
from .sites import Site

OLD, NEW = "2.10.0", "2.13.0"
PRINT_IMPORTABLE = 'import importlib.util as u; print(*filter(u.find_spec, ["blas", "dnn"]), end=".\\n")'


def write_vendor_wheel(directory, name, version="1.0", **wheel_options):
    """Write a wheel that shares vendor/__init__.py, like the nvidia-* wheels, and has data files for sys.prefix."""
    files = {"vendor/__init__.py": "", f"vendor/{name}/__init__.py": f"VERSION = {version!r}\n"}
    files |= {f"vendor/{name}/only_{version[0]}.py": "", f"{name}-{version}.data/data/share/vendor/{name}": version}
    return wheels.write_wheel(directory, name, version, extra_files=files, scripts=[f"{name}-tool"], **wheel_options)


def install_stack(site, with_old=True):
    """Blas exists for both bases. Dnn exists for the newer one alone."""
    for name in "blas", "dnn":
        write_vendor_wheel(site.path / "wheels", name)
    files = []
    addons_by_version = {NEW: ["Blas", "Dnn"]}
    if with_old:
        addons_by_version[OLD] = ["Blas"]
    for version, names in addons_by_version.items():
        base = site.write_easyconfig(version=version, torch_version=NEW, copy_image=False)
        files.append(base.rename(site.path / f"PyTorch-{version}.eb"))
        for name in names:
            addon = site.write_addon(name, [name.lower()], [("PyTorch", version)], versionsuffix=f"-PyTorch-{version}")
            files.append(addon.rename(site.path / f"{name}-1-PyTorch-{version}.eb"))
    site.eb(*files, "--robot=.")


class Stack(Site):
    @property
    def root(self):
        return self.path / "software/PyTorch" / NEW


def get_site(shared):
    return Stack(build_once(shared / "site-stack", lambda directory: install_stack(Site(directory))))
