"""Pass the credentials in the runtime's environment variables only to their registry. It would send them to any."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

from ...model import urls
from .. import easybuild_internals
from .runtime import Argv, get_output_tail, run_command

AUTHENTICATION_ERROR_PATTERN = re.compile(
    r"unauthorized|denied|authentication|credential|forbidden|toomanyrequests", re.IGNORECASE
)
_withheld_variables: dict[str, str] = {}
_requested_registries: set[str] = set()


def withhold_from_environment() -> None:
    """Move the credentials out of os.environ, which EasyBuild logs and the build scripts of sdists can read."""
    for name in set(urls.CREDENTIAL_VARIABLES) & set(os.environ):
        _withheld_variables[name] = os.environ.pop(name)


def _get_registries_in_run() -> set[str]:
    if any(argument.startswith("--easystack") for argument in sys.argv):
        # eb has not yet parsed the later entries, which may name any registry.
        return {*_requested_registries, "later"}
    uris: list[object] = []
    for value in easybuild_internals.get_parameter_values_in_run("image_uri"):
        uris += value.values() if isinstance(value, dict) else [value]
    return _requested_registries | {urls.get_registry(str(uri)) for uri in uris}


class RegistrySession:
    """The credentials for one runtime command, which fetches the images at `uris`."""

    def __init__(self, uris: list[str]) -> None:
        self.registries = set(map(urls.get_registry, uris)) - {""}
        _requested_registries.update(self.registries)
        # The runtime cannot restrict credentials to one of several registries.
        registry = min(self.registries) if len(self.registries) == 1 else ""
        self.credential_query = registry, {**os.environ, **_withheld_variables}, _get_registries_in_run()

    def run(self, command: Argv, *, env: dict[str, str], cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        if not urls.get_registry_credentials(*self.credential_query):
            return run_command(command, env=env, cwd=cwd, stream_output=True)
        if not os.environ.get(urls.CREDENTIALS_REGISTRY_VARIABLE):
            # The credentials may be for another registry, so try anonymous access first.
            result = run_command(command, env=env, cwd=cwd, stream_output=True)
            if not self._is_authentication_error(result):
                return result
            print(f"== retrying with credentials, for {self.credential_query[0]}...", flush=True)
        return run_command(command, env=env | _withheld_variables, cwd=cwd, stream_output=True)

    def get_authentication_hint(self, result: subprocess.CompletedProcess[str]) -> str:
        """Return what to do if `result` is an authentication error, and otherwise ""."""
        if not self._is_authentication_error(result):
            return ""
        if len(self.registries) > 1:
            return "Check the names. For several registries, log in to each with 'apptainer registry login'"
        return urls.get_authentication_hint(*self.credential_query)

    def _is_authentication_error(self, result: subprocess.CompletedProcess[str]) -> bool:
        # A file's mode or a definition file's script can cause "denied" too.
        reason = re.sub("(?i)permission denied", "", get_output_tail(result, 2))
        is_before_post = "Running post scriptlet" not in result.stdout
        return bool(
            result.returncode and self.registries and is_before_post and AUTHENTICATION_ERROR_PATTERN.search(reason)
        )
