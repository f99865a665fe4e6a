"""The status of a site with 200 modules, and a search in it."""

import itertools
import json
import shutil

from support import images, run
from support.sites import Site

from . import make_timer, print_comparison

MODULE_COUNT = 200
PACKAGE_COUNT = 1000


def _create_large_site(directory):
    """Install one module twice, and copy it, with both revisions, to make up MODULE_COUNT."""
    site, image = Site(directory / "site"), images.get_sif("system")
    entry = f"pytorch: 2.13.0, accelerator: cpu, sources: {image.name}, image_dirs: {image.parent}, copy_image: false"
    suffixes = ", ".join(f"{{suffix: -{number}}}" for number in range(1, MODULE_COUNT))

    def generate_easyconfigs(settings=""):
        text = f"format: 1\nbuilds: [{{{entry}, suffix: '-0', include: [{suffixes}], {settings}}}]"
        (site.path / "ebtorch.yaml").write_text(text)
        run(["ebtorch", "generate"], cwd=site.path, env=site.env)

    generate_easyconfigs()
    first = site.path / "easyconfigs/PyTorch-2.13.0-cpu-0.eb"
    for _ in range(2):
        site.eb(first, "--rebuild")
    installed_root, modules = site.root, site.path / "modules/all/PyTorch"
    for number in range(1, MODULE_COUNT):
        copy = shutil.copytree(installed_root, installed_root.with_name(f"2.13.0-cpu-{number}"), symlinks=True)
        shutil.copy(first.with_name(f"PyTorch-{copy.name}.eb"), copy / "current/libexec/easyconfig.txt")
        (modules / f"{copy.name}.lua").symlink_to(copy / "current/modulefile.lua")
    return site, generate_easyconfigs


def benchmark_find(directory):
    """Pad each package inventory to PACKAGE_COUNT with renamed copies of the image's packages, and time a search."""
    site, _ = _create_large_site(directory)
    for path in site.path.glob("software/*/*/revisions/*/libexec/contents.json"):
        contents = json.loads(path.read_text())
        packages = contents["packages"]
        extra_packages = zip(range(PACKAGE_COUNT - len(packages)), itertools.cycle(packages))
        packages += [{**package, "name": f"{package['name']}-{number}"} for number, package in list(extra_packages)]
        path.write_text(json.dumps(contents, separators=(",", ":")))
    variants = {"`eb --version`": make_timer(["eb", "--version"])}
    for requirement in "torch<2.14", "libssl3":
        report = json.loads(run(["ebtorch", "find", "--json", requirement], env=site.env).stdout)
        assert len(report["matches"]) == 2 * MODULE_COUNT and not report["incomplete"]
        variants[f"`{requirement}` in {MODULE_COUNT} modules"] = make_timer(
            ["ebtorch", "find", requirement], env=site.env
        )
    print_comparison("`ebtorch find`", variants, rounds=15)


def benchmark_status(directory):
    site, generate_easyconfigs = _create_large_site(directory)
    options = {"cwd": site.path, "env": site.env}
    for state, settings in ("installed", ""), ("stale", "optional_binds: /scratch"):
        generate_easyconfigs(settings)
        report = json.loads(run(["ebtorch", "status", "--json"], **options).stdout)["modules"]
        assert [module["state"] for module in report] == [state] * MODULE_COUNT
        variants = {
            "`eb --version`": make_timer(["eb", "--version"]),
            f"{MODULE_COUNT} {state} modules": make_timer(["ebtorch", "status"], **options),
        }
        print_comparison("`ebtorch status`", variants, rounds=15)
