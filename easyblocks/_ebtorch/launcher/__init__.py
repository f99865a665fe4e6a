"""The launcher, which every command of a module runs. docs/architecture.md describes the steps of a start.

It runs on the node's Python, from 3.6, and on the image's. So it uses only the standard library, and quotes its
annotations. Each import adds to the start time, so it uses `_signal` and `_socket` instead of `signal` and `socket`,
and avoids `re`, `json` and `typing`. A process cannot import modules after it has entered a container.
"""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    # Returns the module of the named command. The caller passes it in, so the launcher does not import the commands.
    CommandLoader = Callable[[str], Any]
