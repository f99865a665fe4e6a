"""URLs: redact their credentials, parse that of a locked file, and select the registry that gets credentials."""

import re
import urllib.parse
from typing import Any, Iterable, Mapping, NamedTuple, Optional, Set, Tuple

from .names import canonicalize_name

REDACTED = "****"
# An apostrophe may be part of a password, or close a quoted string. docker://name@sha256:... has no credentials.
_USERINFO = re.compile(r"""(\w://)((?:[^/\s'"]|'(?![,:)\]}]))+)@(?!sha256:)""")
# pip expands these from the environment.
_VARIABLES = re.compile(r"\$\{\w+\}(:\$\{\w+\})?")
# A token in the path, as conda's servers use. A plain file server may have /t/torch/ at the same position.
_TOKEN = re.compile(r"""((?i:https?)://[^/\s'"]+/t/)([\w-]{16,}(?![\w.-])|(?!t[A-Za-z_-]*/|\$\{)[\w.~%=+-]+(?=/))""")
_QUERY = re.compile(r"""(\w://[^\s'"?#]+\?)([^\s'"#\\]+)""")
_SECRET_NAME = re.compile("token|key|secret|pass|pwd|auth|sig|credential|session|jwt|ticket|^code$", re.IGNORECASE)
# A long value of any other query parameter may be a secret too, unless the parameter identifies the file.
_PUBLIC_NAME = re.compile(r"id|ref|rev|at|commit|version(id)?|file(name)?|name|path|sha\d+|md5", re.IGNORECASE)
# An environment variable in a dict, such as pip_env, in Python or JSON syntax.
_SECRET_VARIABLE = r"[A-Z0-9_]*(?:TOKEN|PASSWORD|SECRET|_KEY)"
_SETTING = re.compile(rf"""(['"]{_SECRET_VARIABLE}['"] *: *(['"]))((?:\\.|(?!\2)[^\\\n]){{6,}})(?=\2)""")


def _extract_credentials(text: str) -> "Tuple[str, Set[str]]":
    """Return `text` with its credentials redacted, and those credentials."""
    secrets = set()

    def redact_userinfo(match: Any) -> str:
        is_ssh_account = text.endswith("ssh://", 0, match.end(1)) and ":" not in match[2]
        if is_ssh_account or _VARIABLES.fullmatch(match[2]):
            return str(match[0])
        # A user name may be a token, if it has no password or a fixed one.
        user, _, password = match[2].partition(":")
        secrets.add(user if password in ("", "x-oauth-basic") else password)
        return f"{match[1]}{REDACTED}@"

    def redact_token(match: Any) -> str:
        secrets.add(match[2])
        return f"{match[1]}{REDACTED}"

    def redact_setting(match: Any) -> str:
        secrets.add(match[3])
        return f"{match[1]}{REDACTED}"

    def redact_query_field(field: str) -> str:
        name, equals, value = field.partition("=")
        if not equals:
            name, value = "", name
        is_secret = _SECRET_NAME.search(name) or (len(value) >= 16 and not _PUBLIC_NAME.fullmatch(name))
        if not value or not is_secret or _VARIABLES.fullmatch(value):
            return field
        secrets.add(value)
        return name + equals + REDACTED

    redacted = _USERINFO.sub(redact_userinfo, text)
    redacted = _TOKEN.sub(redact_token, redacted)
    redacted = _SETTING.sub(redact_setting, redacted)
    redacted = _QUERY.sub(lambda match: match[1] + "&".join(map(redact_query_field, match[2].split("&"))), redacted)
    return redacted, secrets - {REDACTED}


def redact_credentials(value: Any) -> Any:
    """Replace the credentials in URLs, and in variables such as X_TOKEN, with ****. Recurses into lists and dicts."""
    if isinstance(value, dict):
        secret = {key for key, item in value.items() if isinstance(item, str) and _SETTING.match(f"{key!r}: {item!r}")}
        return {key: REDACTED if key in secret else redact_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_credentials(item) for item in value]
    return _extract_credentials(value)[0] if isinstance(value, str) else value


def strip_credentials(text: str) -> str:
    """Like redact_credentials, but remove user and password, so that a URL works with credentials in ~/.netrc."""
    return re.sub(rf"://(\*+|{_VARIABLES.pattern})@", "://", _extract_credentials(text)[0])


def find_secrets(text: str) -> "Set[str]":
    """Return the passwords and tokens that redact_credentials would replace."""
    return _extract_credentials(text)[1]


def restore_token(url: str, index_urls: "Iterable[str]") -> str:
    """Replace a redacted token in the path of `url` with that of an index on the same server."""
    for index_url in index_urls:
        match = _TOKEN.match(_USERINFO.sub(r"\1", index_url))
        if match and url.startswith(match[1] + REDACTED):
            return url.replace(REDACTED, match[2], 1)
    return url


# Locked files

_LOCKED_FILE = (
    r"(?P<base_url>https?://[^?#\s]+)/(?P<download>(?P<name>[^/?#\s]+)(?:\?[^#\s]*)?)#sha256=(?P<sha256>[0-9a-f]{64})"
)


class LockedFile(NamedTuple):
    """A wheel or an sdist, at BASE_URL/DOWNLOAD#sha256=HASH. `download` is its URL-quoted name, with any query."""

    base_url: str
    download: str
    name: str
    sha256: str

    @classmethod
    def from_url(cls, url: str) -> "LockedFile":
        """Raises ValueError, with the redacted URL, if `url` has another form."""
        match = re.fullmatch(_LOCKED_FILE, url)
        name = urllib.parse.unquote(match["name"]) if match else ""
        # The name becomes part of pip's command line.
        if not match or not re.fullmatch(r"\w[\w.]*-[\w.!+-]+\.(whl|tar\.gz)", name, re.ASCII):
            raise ValueError(redact_credentials(url))
        return cls(match["base_url"], match["download"], name, match["sha256"])

    @property
    def url(self) -> str:
        return f"{self.base_url}/{self.download}"

    @property
    def is_sdist(self) -> bool:
        return not self.name.endswith(".whl")

    @property
    def has_credentials(self) -> bool:
        return "@" in self.base_url.split("/")[2]

    @property
    def project(self) -> str:
        """The project's canonical name."""
        return canonicalize_name(self._split_filename()[0])

    @property
    def version(self) -> str:
        return self._split_filename()[1]

    def _split_filename(self) -> "list[str]":
        """Return the project, the version and any wheel tags. Only an sdist may have a hyphen in its project."""
        if self.is_sdist:
            return self.name[: -len(".tar.gz")].rsplit("-", 1)
        return self.name[: -len(".whl")].split("-")


# Registries

DOCKER_HUB = ("registry-1.docker.io", "docker.io", "index.docker.io")
CREDENTIALS_REGISTRY_VARIABLE = "EBTORCH_LOGIN_REGISTRY"
_PREFIXES = ("APPTAINER_", "SINGULARITY_", "")
CREDENTIAL_VARIABLES = tuple(f"{prefix}DOCKER_{name}" for prefix in _PREFIXES for name in ("USERNAME", "PASSWORD"))


def _normalize_registry(name: str) -> str:
    host = name.split("://")[-1].split("/")[0].lower()
    return DOCKER_HUB[0] if host in DOCKER_HUB else host


def get_registry(uri: str) -> str:
    """Return the HOST[:PORT] that serves the image `uri`, or '' if it is not in a registry."""
    match = re.match(r"(?:docker|oras)://(?:([^/]*[.:][^/]*|localhost)/)?", uri, re.IGNORECASE)
    return _normalize_registry(match[1] or DOCKER_HUB[0]) if match else ""


def get_repository(uri: str) -> str:
    """Return an image's fully qualified name, without tag or digest. A Docker Hub URI may omit host and `library`."""
    registry = get_registry(uri)
    path = re.sub(r"(:[\w.-]+)?(@.*)?$", "", uri.partition("://")[2]).split("/")
    if len(path) > 1 and _normalize_registry(path[0]) == registry:
        path = path[1:]
    if registry != DOCKER_HUB[0]:
        return "/".join([registry, *path])
    return "/".join(["docker.io", *path] if len(path) > 1 else ["docker.io", "library", *path])


def get_credentials_registry(environ: "Mapping[str, str]", registries: "Iterable[str]") -> str:
    """Return the registry that the credentials in CREDENTIAL_VARIABLES are for, or '' if that is ambiguous.

    Those variables name no registry. So it is EBTORCH_LOGIN_REGISTRY, or else the only one of `registries`, which must
    be all that the matrix or the run names.
    """
    if environ.get(CREDENTIALS_REGISTRY_VARIABLE):
        return _normalize_registry(environ[CREDENTIALS_REGISTRY_VARIABLE])
    candidates = set(registries) - {""}
    return candidates.pop() if len(candidates) == 1 else ""


def _read_credentials(environ: "Mapping[str, str]") -> "Optional[Tuple[str, str]]":
    def get_first_value(suffix: str) -> str:
        return next(filter(None, (environ.get(prefix + suffix) for prefix in _PREFIXES)), "")

    user, password = get_first_value("DOCKER_USERNAME"), get_first_value("DOCKER_PASSWORD")
    return (user, password) if user and password else None


def get_registry_credentials(
    registry: str, environ: "Mapping[str, str]", registries: "Iterable[str]"
) -> "Optional[Tuple[str, str]]":
    """Return the user and password in CREDENTIAL_VARIABLES, if they are for `registry`."""
    if registry and registry == get_credentials_registry(environ, registries):
        return _read_credentials(environ)
    return None


def get_authentication_hint(registry: str, environ: "Mapping[str, str]", registries: "Iterable[str]") -> str:
    """Return what the user should do when `registry` denies access."""
    if _read_credentials(environ) and not get_registry_credentials(registry, environ, registries):
        return (
            "The password in APPTAINER_DOCKER_PASSWORD was not sent, because it may be for another registry. "
            f"If it is for this one, set {CREDENTIALS_REGISTRY_VARIABLE}={registry}. "
            "Otherwise log in with 'apptainer registry login'"
        )
    return "Check the name, and log in with 'apptainer registry login'"
