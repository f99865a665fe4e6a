import pytest

from sites import software


@pytest.fixture(scope="session", params=["lumi", "setuid", "unprivileged"])
def runtime(request):
    return request.param


@pytest.fixture
def alice(runtime):
    """A user of a module that was installed with the same kind of runtime, setuid or not."""
    installation = software.install_lumi_module() if runtime == "unprivileged" else software.install_shipped_module()
    software.use_runtime(runtime)
    return software.User("alice", installation)


@pytest.fixture
def bob(alice):
    return software.User("bob", alice.installation)
