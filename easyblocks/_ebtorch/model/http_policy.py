"""Which credentials an HTTP request gets, and which responses are retried.

The easyblock applies these rules with urllib, and the generator with requests, which its registry client needs.
"""

import base64
import urllib.parse
from typing import Callable, Iterable, Optional, Tuple

RETRYABLE_STATUS_CODES = frozenset({429, *range(500, 600)})


def build_authorization_header(
    url: str, index_urls: Iterable[str], read_netrc: Callable[[str], Optional[Tuple[str, str]]]
) -> Optional[str]:
    """Return the Authorization header for a request to `url`, or None if there are no credentials for its server.

    The order is pip's: the user and password in the first of `index_urls` with the same origin, then those that
    `read_netrc(url)` returns, then a user name without a password, which is a token.
    """
    origin = _get_origin(urllib.parse.urlsplit(url))
    indexes = [parts for parts in map(urllib.parse.urlsplit, index_urls) if parts.username or parts.password]
    index = next((parts for parts in indexes if _get_origin(parts) == origin), None)
    netrc_credentials = read_netrc(url) if index is None or index.password is None else None
    if netrc_credentials:
        credentials = ":".join(netrc_credentials).encode()
    elif index is not None:
        credentials = urllib.parse.unquote_to_bytes(f"{index.username}:{index.password or ''}")
    else:
        return None
    return f"Basic {base64.b64encode(credentials).decode()}"


def _get_origin(url: urllib.parse.SplitResult) -> Tuple[str, Optional[str], int]:
    return url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80)
