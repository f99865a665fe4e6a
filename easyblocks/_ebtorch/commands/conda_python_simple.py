"""conda-python-simple: Python, under the name that LUMI's job scripts use."""

from ..model.invocation import Invocation
from ..model.settings import Settings


def plan(settings: Settings, invocation: Invocation) -> Invocation:
    return invocation.as_python()
