"""A package index on loopback, using only the standard library. Usage: index.py DIRECTORY PORT

Under /simple it behaves like PyPI. Under any other path, such as /whl/rocm5.6, it behaves like PyTorch's index: it
announces PEP 658 metadata in the spelling that old pips read too, and answers 403 for a project that it lacks.
A file named `login` in the directory, holding USER:PASSWORD, makes it private.
"""

import base64
import contextlib
import hashlib
import http.server
import re
import sys
import threading
import urllib.parse
import zipfile
from pathlib import Path


def _read_metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith(".dist-info/METADATA")))


def _get_project_name(path):
    name = path.name.split("-")[0] if path.suffix == ".whl" else path.name.rpartition("-")[0]
    return re.sub("[_.]", "-", name).lower()


def _format_link(wheel, attributes):
    if wheel.suffix != ".whl":
        return f'<a href="/files/{wheel.name}#sha256={hashlib.sha256(wheel.read_bytes()).hexdigest()}">{wheel.name}</a>'
    digest, metadata = (hashlib.sha256(data).hexdigest() for data in (wheel.read_bytes(), _read_metadata(wheel)))
    metadata_attributes = " ".join(f'{attribute}="sha256={metadata}"' for attribute in attributes)
    href = f"/files/{urllib.parse.quote(wheel.name)}#sha256={digest}"
    return f'<a href="{href}" {metadata_attributes}>{wheel.name}</a><br/>\n'


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        directory, name = self.server.directory, urllib.parse.unquote(self.path).rstrip("/").rpartition("/")[2]
        is_like_pypi = self.path.startswith("/simple/")
        credentials_file = directory / "login"
        if (
            credentials_file.exists()
            and self.headers["Authorization"] != f"Basic {base64.b64encode(credentials_file.read_bytes()).decode()}"
        ):
            return self.send_reply(401)
        if self.path.startswith("/files/"):
            wheel = directory / name.removesuffix(".metadata")
            self.server.downloads.append(name)
            return self.send_reply(
                200, wheel.read_bytes() if name == wheel.name else _read_metadata(wheel), "binary/octet-stream"
            )
        wheels = [
            path for path in [*directory.glob("*.whl"), *directory.glob("*.tar.gz")] if _get_project_name(path) == name
        ]
        if not wheels:
            return self.send_reply(404 if is_like_pypi else 403)
        attributes = ["data-core-metadata", *([] if is_like_pypi else ["data-dist-info-metadata"])]
        self.send_reply(
            200, "".join(["<!DOCTYPE html>\n", *(_format_link(wheel, attributes) for wheel in wheels)]).encode()
        )

    def send_reply(self, status, body=b"", content_type="text/html"):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Index(http.server.ThreadingHTTPServer):
    def __init__(self, directory, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.directory, self.downloads = Path(directory), []
        self.url = f"http://127.0.0.1:{self.server_address[1]}"


@contextlib.contextmanager
def serve_directory(directory):
    with Index(directory) as index:
        threading.Thread(target=index.serve_forever, daemon=True).start()
        try:
            yield index
        finally:
            index.shutdown()


if __name__ == "__main__":
    Index(sys.argv[1], int(sys.argv[2])).serve_forever()
