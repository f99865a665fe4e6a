"""Push images to a real registry, and put a gateway before it that behaves like the public registries."""

import base64
import contextlib
import hashlib
import http.server
import json
import threading
import time
import urllib.parse

import requests

from . import run

MANIFEST = "application/vnd.oci.image.manifest.v1+json"
INDEX = "application/vnd.oci.image.index.v1+json"


def _make_descriptor(media_type, data):
    return {"mediaType": media_type, "digest": f"sha256:{hashlib.sha256(data).hexdigest()}", "size": len(data)}


def publish_image(port, name, *, arches=("amd64",), like=None, **env):
    """Push REPOSITORY:TAG, and return its digest. It has the layers of the tag `like`, or none."""
    repository, tag = name.split(":")
    api = f"http://127.0.0.1:{port}/v2/{repository}"

    def put_manifest(media_type, document, reference=None):
        data = json.dumps({"schemaVersion": 2, "mediaType": media_type, **document}).encode()
        entry = _make_descriptor(media_type, data)
        url = f"{api}/manifests/{reference or entry['digest']}"
        requests.put(url, data, headers={"Content-Type": media_type}).raise_for_status()
        return entry

    layers = requests.get(f"{api}/manifests/{like}", headers={"Accept": MANIFEST}).json()["layers"] if like else []
    entries = []
    for arch in arches:
        image_platform = {"architecture": arch, "os": "linux"}
        settings = {"Env": [f"{key}={value}" for key, value in {"PATH": "/usr/bin:/bin", **env}.items()]}
        rootfs = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
        data = json.dumps({**image_platform, "config": settings, "rootfs": rootfs}).encode()
        config = _make_descriptor("application/vnd.oci.image.config.v1+json", data)
        upload = requests.post(f"{api}/blobs/uploads/").headers["Location"]
        requests.put(upload, data, params={"digest": config["digest"]}).raise_for_status()
        entry = put_manifest(MANIFEST, {"config": config, "layers": layers}, tag if len(arches) == 1 else None)
        entries.append({**entry, "platform": image_platform})
    return (entries[0] if len(arches) == 1 else put_manifest(INDEX, {"manifests": entries}, tag))["digest"]


class RegistryGateway(http.server.ThreadingHTTPServer):
    """Issues bearer tokens, paginates tags in pairs, and can rate-limit. The upstream registry verifies the tokens.

    Start that registry with the environment variables in `registry_settings`, and set `target` to its port.
    """

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host, self.target = f"127.0.0.1:{self.server_address[1]}", None
        self.credentials = None  # USER:PASSWORD, without which tokens grant nothing
        self.retry_delays = []  # the Retry-After values of the next responses
        self.token_use_limit = 1000  # a token expires after this many requests
        self.tokens, self.requests = {}, []
        self.key, self.certificate = directory / "key.pem", directory / "certificate.pem"
        files = ["-keyout", self.key, "-out", self.certificate]
        run(["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test", *files])
        self.registry_settings = {
            "REGISTRY_AUTH_TOKEN_REALM": f"http://{self.host}/token",
            "REGISTRY_AUTH_TOKEN_SERVICE": "registry",
            "REGISTRY_AUTH_TOKEN_ISSUER": "test",
            "REGISTRY_AUTH_TOKEN_ROOTCERTBUNDLE": str(self.certificate),
        }

    def issue_token(self, repository):
        def encode_base64url(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=").decode()

        header = {"typ": "JWT", "alg": "RS256", "x5c": ["".join(self.certificate.read_text().splitlines()[1:-1])]}
        access = [{"type": "repository", "name": repository, "actions": ["pull"]}] if repository else []
        claims = {"iss": "test", "aud": "registry", "exp": int(time.time()) + 600, "jti": str(len(self.tokens))}
        text = ".".join(encode_base64url(json.dumps(part).encode()) for part in (header, {**claims, "access": access}))
        signature = run(["openssl", "dgst", "-sha256", "-hex", "-sign", self.key], input=text).stdout.split()[-1]
        token = f"{text}.{encode_base64url(bytes.fromhex(signature))}"
        self.tokens[token] = self.token_use_limit
        return token


class PlainHandler(http.server.BaseHTTPRequestHandler):
    def send_reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        # Clients try HTTPS first, and a TLS ClientHello may lack the newline that this server would wait for.
        if self.rfile.peek(1).startswith(b"\x16"):
            self.rfile.read1()
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        else:
            super().handle()

    def log_message(self, *_):
        pass


class _Handler(PlainHandler):
    def do_GET(self):
        gateway, url = self.server, urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        authorization = self.headers.get("Authorization", " ").split(" ")[1]
        gateway.requests.append(f"{self.command} {url.path}")
        if url.path == "/token":
            credentials = base64.b64decode(authorization).decode()
            if credentials and credentials != gateway.credentials:
                return self.send_reply(401)
            repository = query["scope"].split(":")[1] if credentials == (gateway.credentials or "") else None
            return self.send_reply(200, json.dumps({"token": gateway.issue_token(repository)}).encode())
        if gateway.retry_delays and url.path != "/v2/":
            return self.send_reply(
                429, b'{"errors": [{"code": "TOOMANYREQUESTS"}]}', {"Retry-After": gateway.retry_delays.pop(0)}
            )
        headers = {"Accept": self.headers["Accept"]}
        if gateway.tokens.get(authorization):
            gateway.tokens[authorization] -= 1
            headers["Authorization"] = f"Bearer {authorization}"
        # Without `auth`, a test's ~/.netrc would replace the token here.
        target = f"http://127.0.0.1:{gateway.target}{url.path}"
        response = requests.request(self.command, target, headers=headers, auth=lambda request: request)
        forwarded_headers = ("Content-Type", "Docker-Content-Digest", "WWW-Authenticate")
        body = response.content
        headers = {name: response.headers[name] for name in forwarded_headers if name in response.headers}
        if url.path.endswith("/tags/list") and response.ok:
            tags = sorted(tag for tag in response.json()["tags"] if tag > query.get("last", ""))
            body = json.dumps({"tags": tags[:2]}).encode()
            if tags[2:]:
                headers["Link"] = f'<{url.path}?n=2&last={tags[1]}>; rel="next"'
        self.send_reply(response.status_code, body, headers)

    do_HEAD = do_GET


@contextlib.contextmanager
def serve_gateway(directory):
    with RegistryGateway(directory) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
