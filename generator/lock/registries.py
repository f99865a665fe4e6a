"""Query OCI registries, with the container runtime's credentials and plain-HTTP settings."""

from __future__ import annotations

import base64
import hashlib
import json
import os
import re
import urllib.parse
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import oras.provider
import requests
from easybuild.easyblocks.generic._ebtorch.model import urls
from easybuild.easyblocks.generic._ebtorch.model.urls import DOCKER_HUB

from ..errors import InputError
from ..planning.plan import Plan
from .network import Session, UnavailableError, translate_http_errors
from .storage import DIGEST_PATTERN

_ARCHES = {"amd64": "x86_64", "arm64": "aarch64"}
_ACCEPT = {
    "Accept": "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
}
MAX_PAGES = 1000


@dataclass(frozen=True)
class ImageReference:
    name: str  # the URI as written, without tag and digest
    host: str
    repository: str
    tag: str
    digest: str

    @classmethod
    def from_uri(cls, uri: str) -> ImageReference:
        match = re.fullmatch(
            rf"(\w+://([\w.-]+(?::\d+)?/)?([\w./-]+))(?::(\w[\w.-]*))?(?:@({DIGEST_PATTERN}))?", uri, re.I
        )
        if not match:
            raise InputError(
                "image_uri is not docker://[HOST/]NAME[:TAG][@sha256:DIGEST]; it must not contain credentials"
            )
        name, first, repository, tag, digest = (part or "" for part in match.groups())
        host = urls.get_registry(uri)
        if not re.search(r"[.:]|^localhost/$", first, re.I):
            repository = first + repository
        if host in DOCKER_HUB and "/" not in repository:
            repository = f"library/{repository}"
        return cls(name, host, repository, tag or ("" if digest else "latest"), digest.lower())


class _RepositoryClient(oras.provider.Registry):
    def do_request(self, url: str, method: str = "GET", *, headers: Any = None, **_: Any) -> requests.Response:
        """Send a request. ORAS's method would retry any failure for two minutes, and never renew a token."""
        response = self.session.request(method, url, headers={**(headers or {}), **self.auth.get_auth_header()})
        # Basic credentials were sent with the request, so only a bearer token justifies a second attempt.
        if response.status_code == 401 and response.headers.get("WWW-Authenticate", "").lower().startswith("bearer"):
            headers, is_authenticated = self.auth.authenticate_request(response, dict(headers or {}), refresh=True)
            if is_authenticated:
                response = self.session.request(method, url, headers=headers)
        response.raise_for_status()
        return response


class RegistryClient:
    """A client that caches each response, and contacts an unreachable registry only once."""

    def __init__(self, plan: Plan) -> None:
        # Count the registries of all cells. Otherwise selecting one cell could send credentials to the wrong registry.
        image_uris = [build.settings.get("image_uri") for build in plan.builds]
        image_uris += [group.get("image_uri") for build in plan.builds for group in build.parameters]
        uris = [
            uri
            for image_uri in filter(None, image_uris)
            for uri in (image_uri.values() if isinstance(image_uri, dict) else [image_uri])
        ]
        self._registry_hosts = set(map(urls.get_registry, uris))
        self.credentials_registry = urls.get_credentials_registry(os.environ, self._registry_hosts)
        self._ping_results: dict[str, requests.Response | UnavailableError] = {}
        self._get_client = cache(self._create_client)
        self._get_document = cache(self._fetch_document)
        self._get_tags = cache(self._fetch_tags)
        self._get_digest = cache(self._fetch_digest)

    def get_digest(self, image: ImageReference) -> str:
        """Return the tag's current digest. For a multi-architecture image, it is the digest of the index."""
        return self._get_digest(image.host, image.repository, image.tag)

    def list_tags(self, image: ImageReference) -> list[str]:
        return self._get_tags(image.host, image.repository)

    def get_arches(self, image: ImageReference) -> set[str]:
        with translate_http_errors(image.host, self._get_credentials_hint(image.host)):
            manifests = self._get_manifest(image, image.digest or image.tag).get("manifests")
            systems = (
                [item.get("platform", {}) for item in manifests] if manifests else [self._get_configuration(image)]
            )
            names = [system["architecture"] for system in systems if system.get("os") == "linux"]
        return {_ARCHES.get(name, name) for name in names}

    def get_environment(self, image: ImageReference) -> dict[str, str]:
        """Return the environment variables in the image's configuration."""
        with translate_http_errors(image.host, self._get_credentials_hint(image.host)):
            return dict(
                item.partition("=")[::2] for item in self._get_configuration(image).get("config", {}).get("Env") or []
            )

    def _get_credentials_hint(self, host: str) -> str:
        return urls.get_authentication_hint(host, os.environ, self._registry_hosts)

    def _get_manifest(self, image: ImageReference, reference: str) -> Any:
        return self._get_document(image.host, image.repository, f"manifests/{reference}")

    def _get_configuration(self, image: ImageReference) -> Any:
        manifest = self._get_manifest(image, image.digest or image.tag)
        if "manifests" in manifest:
            manifest = self._get_manifest(image, manifest["manifests"][0]["digest"])
        if not re.search(r"(image\.config|container\.image)\.v1\+json", manifest["config"]["mediaType"]):
            return {}
        return self._get_document(image.host, image.repository, f"blobs/{manifest['config']['digest']}")

    def _send_request(self, host: str, repository: str, path: str, method: str = "GET") -> requests.Response:
        client = self._get_client(host, repository)
        return client.do_request(f"{client.prefix}://{host}/v2/{repository}/{path}", method, headers=_ACCEPT)

    def _fetch_document(self, host: str, repository: str, path: str) -> Any:
        return _parse_document(self._send_request(host, repository, path), host, path)

    def _fetch_digest(self, host: str, repository: str, tag: str) -> str:
        path = f"manifests/{tag}"
        with translate_http_errors(f"{host} (image {repository}:{tag})", self._get_credentials_hint(host)):
            # Docker Hub does not count a HEAD as a pull.
            headers = self._send_request(host, repository, path, "HEAD").headers
            digest, kind = headers.get("Docker-Content-Digest", ""), headers.get("Content-Type", "")
            if re.fullmatch(DIGEST_PATTERN, digest) and kind.partition(";")[0] in _ACCEPT["Accept"].split(", "):
                return digest
            response = self._send_request(host, repository, path)
            _parse_document(response, host, path)
            return _compute_digest(response)

    def _fetch_tags(self, host: str, repository: str) -> list[str]:
        server, tags = f"{host} (tag list of {repository})", dict[str, None]()
        with translate_http_errors(server, self._get_credentials_hint(host)):
            response = self._send_request(host, repository, "tags/list")
            for _ in range(MAX_PAGES):
                page, count = _parse_document(response, host, "tags/list")["tags"] or [], len(tags)
                tags.update(dict.fromkeys(page))
                if not page or "next" not in response.links:
                    return list(tags)
                url = urllib.parse.urljoin(response.url, response.links["next"]["url"])
                # The next request carries the credentials.
                if urllib.parse.urlsplit(url)[:2] != urllib.parse.urlsplit(response.url)[:2]:
                    raise UnavailableError(
                        f"{server} links to another server for the next page. Report it to its administrators"
                    )
                if len(tags) == count:
                    break
                response = self._get_client(host, repository).do_request(url)
        raise UnavailableError(f"{server} repeats a page or exceeds {MAX_PAGES} pages. Report it to its administrators")

    def _create_client(self, host: str, repository: str) -> _RepositoryClient:
        """Create a client for one repository, because that is the scope of a token."""
        if host not in self._ping_results:
            try:
                self._ping_results[host] = _ping_registry(host)
            except UnavailableError as error:
                self._ping_results[host] = error
        ping_result = self._ping_results[host]
        if isinstance(ping_result, UnavailableError):
            raise ping_result
        credentials = urls.get_registry_credentials(host, os.environ, self._registry_hosts) or _read_stored_credentials(
            host
        )
        uses_basic_auth = credentials and ping_result.headers.get("WWW-Authenticate", "").lower().startswith("basic")
        client = _RepositoryClient(
            host, insecure=ping_result.url.startswith("http:"), auth_backend="basic" if uses_basic_auth else "token"
        )
        client.session = client.auth.session = Session(netrc=False)
        if credentials:
            client.auth.set_basic_auth(*credentials)
        return client


def _compute_digest(response: requests.Response) -> str:
    return "sha256:" + hashlib.sha256(response.content).hexdigest()


def _parse_document(response: requests.Response, host: str, path: str) -> Any:
    """Return the JSON document at `path`. A proxy or a registry under maintenance may return 200 with any body."""
    kind, _, reference = path.partition("/")
    try:
        document = response.json()
        keys = {"manifests": {"manifests", "layers"}, "tags": {"tags"}}.get(kind)
        is_valid = not keys or bool(keys & document.keys())
    except (AttributeError, ValueError):
        is_valid = False
    if not is_valid or (reference.startswith("sha256:") and reference != _compute_digest(response)):
        content_type = response.headers.get("Content-Type", "none")
        raise UnavailableError(
            f"{host} does not return the requested {path} (Content-Type: {content_type}). "
            "It may be down for maintenance, or behind a login page"
        )
    return document


def _ping_registry(host: str) -> requests.Response:
    """Request /v2/. Like the runtime, fall back to plain HTTP only for localhost or if the user allows it."""
    allows_http = (_get_runtime_setting("NO_HTTPS") or _get_runtime_setting("NOHTTPS")).lower() in ("1", "t", "true")
    session = Session(netrc=False)
    with translate_http_errors(host, "Check the name"):
        try:
            return session.get(f"https://{host}/v2/")
        except requests.ConnectionError as error:
            if allows_http or host.partition(":")[0] in ("localhost", "127.0.0.1"):
                return session.get(f"http://{host}/v2/")
            if re.search("WRONG_VERSION_NUMBER|RECORD_LAYER_FAILURE", str(error)):
                raise UnavailableError(f"{host} speaks plain HTTP. To allow that, set APPTAINER_NO_HTTPS=1") from None
            raise


def _get_runtime_setting(name: str) -> str:
    return os.environ.get(f"APPTAINER_{name}") or os.environ.get(f"SINGULARITY_{name}", "")


def _read_stored_credentials(host: str) -> tuple[str, str] | None:
    home = Path.home()
    directories = (
        [_get_runtime_setting("CONFIGDIR")]
        if _get_runtime_setting("CONFIGDIR")
        else [home / ".apptainer", home / ".singularity"]
    )
    files = [*(Path(directory, "docker-config.json") for directory in directories), home / ".docker/config.json"]
    if _get_runtime_setting("AUTH_FILE"):
        files = [Path(_get_runtime_setting("AUTH_FILE"))]
    for path in filter(Path.is_file, files):
        try:
            for key, entry in json.loads(path.read_bytes()).get("auths", {}).items():
                name = key.split("://")[-1].split("/")[0].lower()
                if entry.get("auth") and (name == host or {name, host} <= set(DOCKER_HUB)):
                    user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
                    return user, password
        except (AttributeError, ValueError):
            raise InputError(
                "this is not a valid credentials file; remove it, and run 'apptainer registry login'", path
            ) from None
    return None
