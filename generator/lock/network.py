"""The HTTP session and error handling that the registry client and the index client share."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import requests
from easybuild.easyblocks.generic._ebtorch.model.http_policy import RETRYABLE_STATUS_CODES, build_authorization_header
from easybuild.easyblocks.generic._ebtorch.model.urls import strip_credentials
from easybuild.easyblocks.generic.pytorchcontainer import DeadlineResponse
from requests.adapters import HTTPAdapter
from requests.utils import get_netrc_auth
from urllib3.exceptions import MaxRetryError, ResponseError
from urllib3.util import Retry

from ..errors import InputError

TIMEOUT_SECONDS = (10, 60)
MAX_RETRY_AFTER_SECONDS = 120


class UnavailableError(InputError):
    """A server gave no usable response. Only the modules that need it fail."""

    def __init__(self, message: str) -> None:
        super().__init__(strip_credentials(message))


class _Retry(Retry):
    def increment(self, method: Any = None, url: Any = None, response: Any = None, *args: Any, **kwargs: Any) -> Any:
        # Docker Hub's rate limit can last for hours.
        if response and (self.get_retry_after(response) or 0) > MAX_RETRY_AFTER_SECONDS:
            raise MaxRetryError(kwargs["_pool"], url, ResponseError("the wait is too long"))
        return super().increment(method, url, response, *args, **kwargs)


class _Adapter(HTTPAdapter):
    def send(self, request: Any, *args: Any, **kwargs: Any) -> Any:
        return super().send(request, *args, **{**kwargs, "timeout": TIMEOUT_SECONDS})

    def cert_verify(self, conn: Any, *args: Any, **kwargs: Any) -> None:
        """Install the response deadline. requests calls this for every connection pool, with or without a proxy."""
        if conn.ConnectionCls.response_class is not DeadlineResponse:
            conn.ConnectionCls = type("Connection", (conn.ConnectionCls,), {"response_class": DeadlineResponse})
        super().cert_verify(conn, *args, **kwargs)


class Session(requests.Session):
    """A session that times out on a silent or slow server, and honours Retry-After.

    It selects the credentials itself, because requests would let ~/.netrc override a token or those in a URL.
    """

    def __init__(self, *, netrc: bool) -> None:
        super().__init__()
        self._uses_netrc, self.auth = netrc, self._add_credentials
        retry = _Retry(4, connect=1, read=1, other=0, backoff_factor=0.5, status_forcelist=RETRYABLE_STATUS_CODES)
        retry.raise_on_status = False
        for scheme in "http://", "https://":
            self.mount(scheme, _Adapter(max_retries=retry))

    def _add_credentials(self, request: Any) -> Any:
        header = build_authorization_header(request.url, [request.url], self._read_netrc)
        if header:
            request.headers.setdefault("Authorization", header)
        return request

    def _read_netrc(self, url: str) -> tuple[str, str] | None:
        return get_netrc_auth(url) if self._uses_netrc else None

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        if self.should_strip_auth(response.request.url, prepared_request.url):
            prepared_request.headers.pop("Authorization", None)
        self._add_credentials(prepared_request)


@contextlib.contextmanager
def translate_http_errors(server: str, credentials_hint: str) -> Iterator[None]:
    """Convert the exceptions of a request to `server` into an UnavailableError with a one-line message."""
    try:
        yield
    except requests.HTTPError as error:
        response = error.response
        retry_after = response.headers.get("Retry-After", "")
        retry_hint = f"Try again {f'in {retry_after} s' if retry_after.isdigit() else 'later'}"
        hints = {
            401: credentials_hint,
            403: credentials_hint,
            404: "Check the name",
            429: f"That is its rate limit. {retry_hint}",
        }
        description = f"{response.status_code} {response.reason}. {hints.get(response.status_code, retry_hint)}"
        raise UnavailableError(f"{server} answers {description}") from None
    except (requests.ConnectionError, requests.Timeout) as error:
        # The full text is a chain of exceptions that includes the URL.
        reason = re.search(r"\[(?:Errno -?\d+|SSL[^\]]*)\] ([^'\"(]+)|(timed out)", str(error))
        detail = f" ({(reason[1] or reason[2]).strip()})" if reason else ""
        raise UnavailableError(
            f"{server} cannot be reached{detail}. Check the URL, the network and any proxy"
        ) from None
    except (requests.RequestException, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnavailableError(f"{server} gave an answer that cannot be read ({type(error).__name__})") from None
