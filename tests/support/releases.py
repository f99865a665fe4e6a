"""The easyblocks of earlier releases, from the repository's history."""

from . import REPO, WORK, build_once, run

FIRST, SECOND, THIRD, FOURTH = "e5a24e7", "0644d5c", "be695d1", "4432626"


def get_easyblocks_option(release):
    """Return the eb option that loads the easyblocks of `release` into an EasyBuild without ebtorch."""

    def export_release(directory):
        run(["bash", "-c", f"git -C {REPO} archive {release} easyblocks | tar -x -C {directory}"])

    return f"--include-easyblocks={build_once(WORK / release, export_release)}/easyblocks/*.py"


def get_release_environment(release):
    """Return the environment variables that make `ebtorch` and `eb` use the code of `release`."""

    def export_release(directory):
        for source, target in ("generator", "ebtorch"), ("easyblocks", "easybuild/easyblocks/generic"):
            run(["bash", "-c", f"git -C {REPO} archive --prefix={target}/ {release}:{source} | tar -x -C {directory}"])

    return {"PYTHONPATH": str(build_once(WORK / f"{release}-packages", export_release))}
