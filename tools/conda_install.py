"""Install conda-forge packages with neither conda nor root."""

import argparse
import asyncio
import os
from datetime import UTC, datetime
from pathlib import Path

import rattler

# Later builds are left out, so every machine gets the same packages.
PINNED_ON = datetime(2027, 1, 10, tzinfo=UTC)
CACHE = Path(__file__).resolve().parents[1] / ".work/conda-cache"
# conda-forge's libfuse 3.18 never answers FUSE_STATX, so statx() on a file of a mounted image blocks forever. 3.17 has
# the same soname. It replaces the solver's choice afterwards, because as a constraint it would downgrade Apptainer.
BROKEN_LIBFUSE, WORKING_LIBFUSE = "libfuse3 3.18.*", "libfuse3 3.17.*"


async def install_packages(prefix: Path, specs: list[str], used_at: Path | None) -> None:
    gateway, node = rattler.Gateway(cache_dir=CACHE / "index"), rattler.VirtualPackage.detect()

    async def solve_specs(specs: list[str]) -> list[rattler.RepoDataRecord]:
        return await rattler.solve(["conda-forge"], specs, gateway, virtual_packages=node, exclude_newer=PINNED_ON)

    records = await solve_specs(specs)
    for index, record in enumerate(records):
        # A test asks for the broken one by name.
        if rattler.MatchSpec(BROKEN_LIBFUSE).matches(record) and "libfuse3=3.18" not in specs:
            (records[index],) = filter(rattler.MatchSpec(WORKING_LIBFUSE).matches, await solve_specs([WORKING_LIBFUSE]))
    await rattler.install(records, prefix, CACHE / "packages", show_progress=False, alternative_target_prefix=used_at)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix", type=Path)
    parser.add_argument("packages", nargs="+")
    parser.add_argument("--used-at", type=Path, help="the path that the prefix will have in an image")
    options = parser.parse_args()
    asyncio.run(install_packages(options.prefix.absolute(), options.packages, options.used_at))
    # rattler's threads can outlive the interpreter's shutdown.
    os._exit(0)
