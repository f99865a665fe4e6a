"""In the image: keep credentials off the command lines of the programs that pip starts, where every user can read them.

pip passes its index URLs to the pip that fills a build environment, and a requirement's credentials to git.
Run as a script, this is that second pip, and takes its arguments from the environment.
"""

from __future__ import annotations

import json
import os
import runpy
import subprocess
import sys
from typing import Any
from urllib.parse import unquote, urlsplit

from _ebtorch.model.urls import find_secrets, redact_credentials

ARGUMENTS_VARIABLE = "EBTORCH_PIP_ARGUMENTS"
GIT_HELPER = '!f() { printf "username=%s\\npassword=%s\\n" "$EBTORCH_GIT_USER" "$EBTORCH_GIT_PASSWORD"; }; f'


def patch_popen() -> None:
    original_init = subprocess.Popen.__init__

    def init_without_credentials(process: Any, args: Any, *positional: Any, **options: Any) -> None:
        if isinstance(args, list) and (find_secrets(" ".join(map(str, args))) or "--password" in args):
            args, variables = _move_credentials_to_environment(list(map(str, args)))
            options["env"] = {**(options.get("env") or os.environ), **variables}
        original_init(process, args, *positional, **options)

    subprocess.Popen.__init__ = init_without_credentials  # type: ignore[method-assign, assignment]


def _move_credentials_to_environment(argv: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return `argv` without its credentials, and the environment variables that pass them instead."""
    if argv[0] == sys.executable and argv[2:3] == ["install"]:
        return [sys.executable, __file__], {ARGUMENTS_VARIABLE: json.dumps(argv[1:])}
    program = os.path.basename(argv[0])
    variables: dict[str, str] = {}
    if program == "git":
        for index, argument in enumerate(argv):
            if argument.startswith(("http://", "https://")) and urlsplit(argument).username:
                argv[index], variables = _configure_git_credentials(argument)
        # git fetches the files only at the checkout, whose command has no URL.
        os.environ.update(variables)
    if program in ("git", "hg", "svn", "bzr") and (find_secrets(" ".join(argv)) or "--password" in argv):
        url = redact_credentials(next((argument for argument in argv if "://" in argument), "a URL"))
        sys.exit(
            f"ERROR: every user could read the credentials for {url} in {program}'s command line. "
            f"Take them out of the requirement, and give them to {program} in its own settings"
        )
    return argv, variables


def _configure_git_credentials(secret_url: str) -> tuple[str, dict[str, str]]:
    """Return the URL without credentials, and the environment variables of a credential helper that has them."""
    url = urlsplit(secret_url)
    host = url.netloc.rpartition("@")[2]
    # The empty value disables the maintainer's own helpers, which would run first, and store these credentials.
    settings = [f"'credential.{url.scheme}://{host}.helper={helper}'" for helper in ("", GIT_HELPER)]
    return url._replace(netloc=host).geturl(), {
        "GIT_CONFIG_PARAMETERS": " ".join([os.environ.get("GIT_CONFIG_PARAMETERS", ""), *settings]).strip(),
        "EBTORCH_GIT_USER": unquote(url.username or ""),
        "EBTORCH_GIT_PASSWORD": unquote(url.password or ""),
    }


if __name__ == "__main__":
    sys.argv = json.loads(os.environ.pop(ARGUMENTS_VARIABLE))
    runpy.run_path(sys.argv[0], run_name="__main__")
