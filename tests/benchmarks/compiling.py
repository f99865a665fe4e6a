"""Installing an add-on that compiles, for the first time and again."""

from ebtorch.lock.indexes import IndexClient
from support import OFFLINE, WORK, images
from support.sites import Site

from . import make_timer


def benchmark_recompilation(directory):
    site = Site(directory)
    image, index_url = images.get_devel_sif(), IndexClient().default_url
    base = f"pytorch: 2.13.0, accelerator: cpu, sources: {image.name}, image_dirs: {WORK}, copy_image: false"
    addon = f"name: Scatter, version: 2.1.2, pip_requirements: torch-scatter==2.1.2, pip_index_url: '{index_url}'"
    (path,) = site.generate_from_matrix(f"builds: [{{{base}}}]", f"addons: [{{{addon}}}]")
    site.eb(*path.parent.glob("PyTorch-*.eb"))
    site.eb("--fetch", path)
    time_install = make_timer(site.build_command(path, "--rebuild", prefix=OFFLINE), env=site.env)
    first_seconds, cached_seconds = time_install(), time_install()
    print(f"| Installing torch-scatter | the first time | {first_seconds:.0f} s | | 1.00 |")
    print(f"| | again | {cached_seconds:.0f} s | | {cached_seconds / first_seconds:.2f} |")
