"""list-packages: list all packages."""

from ..model.invocation import Invocation
from ..model.settings import Settings


def plan(settings: Settings, invocation: Invocation) -> Invocation:
    return invocation.as_python("-m", "pip", "list", "--disable-pip-version-check")
