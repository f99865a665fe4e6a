"""Download a file with EasyBuild's settings.

EasyBuild's own download_file sends its headers along every redirect, and never times out on a server that sends slowly.
"""

from __future__ import annotations

import http.client
import netrc
import os
import re
import shutil
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from easybuild.tools.build_log import EasyBuildError
from easybuild.tools.config import build_option
from easybuild.tools.filetools import parse_http_header_fields_urlpat

from ...model.http_policy import RETRYABLE_STATUS_CODES, build_authorization_header
from ...model.urls import redact_credentials, restore_token
from .response_deadline import DeadlineResponse

RETRY_DELAYS = (1, 4)


def download_file(url: str, target: Path, index_urls: Sequence[str]) -> None:
    """Download `url` to `target`. The credentials in each of `index_urls` are sent only to that server."""
    context = ssl._create_unverified_context() if build_option("insecure_download") else None
    opener = urllib.request.build_opener(_HttpHandler, _HttpsHandler(context=context), _HeaderHandler(index_urls))
    request_url, timeout = restore_token(url, index_urls), build_option("download_timeout") or 60
    for delay in (*RETRY_DELAYS, None):
        try:
            with opener.open(request_url, timeout=timeout) as response, target.open("wb") as file:
                shutil.copyfileobj(response, file, 1 << 20)
                if response.length:
                    raise http.client.IncompleteRead(b"", response.length)
            return
        except (OSError, http.client.HTTPException) as error:
            is_permanent = isinstance(error, urllib.error.HTTPError) and error.code not in RETRYABLE_STATUS_CODES
            if delay is None or is_permanent:
                raise EasyBuildError(
                    "%s is not in the source cache, and downloading it failed (%s). "
                    "Check the index and its credentials, or run `eb --fetch` on a node that can reach it",
                    *redact_credentials([url, str(error)]),
                ) from None
            time.sleep(delay)


class _HeaderHandler(urllib.request.BaseHandler):
    """Sets the headers separately for each URL in a chain of redirects."""

    def __init__(self, index_urls: Sequence[str]) -> None:
        self._index_urls = index_urls

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        request.add_unredirected_header("User-Agent", "EasyBuild")
        if header := build_authorization_header(request.full_url, self._index_urls, _read_netrc):
            request.add_unredirected_header("Authorization", header)
        for setting in build_option("http_header_fields_urlpat") or []:
            for pattern, fields in parse_http_header_fields_urlpat(setting).items():
                for name, _, value in (field.partition(":") for field in fields):
                    if re.search(pattern, request.full_url):
                        request.add_unredirected_header(name, value.strip())
        return request

    https_request = http_request


def _read_netrc(url: str) -> tuple[str, str] | None:
    """Return the user and password for the URL's host. The `default` entry is ignored: a redirect may lead anywhere."""
    try:
        hosts = netrc.netrc(os.environ.get("NETRC", os.path.expanduser("~/.netrc"))).hosts
    except FileNotFoundError:
        return None
    except netrc.NetrcParseError as error:
        raise EasyBuildError("%s cannot be read near line %s. Correct it", error.filename, error.lineno) from None
    entry = hosts.get(urllib.parse.urlsplit(url).hostname or "")
    return (entry[0], entry[2] or "") if entry else None


class _DeadlineHandler(urllib.request.AbstractHTTPHandler):
    def do_open(self, http_class: Any, *args: Any, **kwargs: Any) -> Any:
        connection: Any = type("Connection", (http_class,), {"response_class": DeadlineResponse})
        return super().do_open(connection, *args, **kwargs)


class _HttpHandler(_DeadlineHandler, urllib.request.HTTPHandler):
    pass


class _HttpsHandler(_DeadlineHandler, urllib.request.HTTPSHandler):
    pass
