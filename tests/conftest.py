import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from support import LAUNCH_MODES, build_once, images
from support.sites import ALL_CHECKS, Site

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_environment():
    """Restore os.environ after each test, because EasyBuild modifies it in the calling process."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A directory that all pytest-xdist workers of this run share."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session")
def installed(shared):
    """Return a function that gets a shared, read-only site with `real` or another image layout installed."""

    def install_layout(layout, directory):
        site = Site(directory)
        site.env |= ALL_CHECKS
        parameters = {"copy_image": False}
        if layout == "real":
            layout = None
            parameters |= {"sources": [images.REAL.name], "image_dirs": [str(images.REAL.parent)]}
        site.install(layout, "--read-only-installdir", **parameters)

    def get_site(layout, request=None):
        is_alone = request and request.node.get_closest_marker("alone")
        name = f"site-{layout}-{os.getpid()}" if is_alone else f"site-{layout}"
        return Site(build_once(shared / name, lambda directory: install_layout(layout, directory)))

    return get_site


@pytest.fixture
def site(tmp_path):
    """An empty site for this test only."""
    return Site(tmp_path / "site")


@pytest.fixture
def user(request, installed, tmp_path):
    return installed("system", request).create_user(tmp_path / "home")


@pytest.fixture(params=LAUNCH_MODES)
def each_launch_mode(request, user):
    """The `user` fixture, parametrized over the launch modes."""
    user.env |= LAUNCH_MODES[request.param]
    return user


@pytest.fixture(params=images.LAYOUTS)
def any_user(request, installed, tmp_path):
    """A user, parametrized over the image layouts."""
    return installed(request.param, request).create_user(tmp_path / "home")


@pytest.fixture
def unbound_directory():
    """A directory outside $HOME and /tmp, which the runtime does not bind by default."""
    parent = next(path for path in ("/var/local", "/run/lock") if os.access(path, os.W_OK))
    directory = Path(tempfile.mkdtemp(prefix="ebtorch-test-", dir=parent))
    yield directory
    shutil.rmtree(directory)
