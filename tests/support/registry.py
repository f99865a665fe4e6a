"""A real OCI registry on loopback, behind a proxy that can drop or stall connections."""

import contextlib
import json
import socket
import socketserver
import subprocess
import threading

from . import run, wait_until


def write_oci_layout(root, directory, settings=None):
    """Write a root file system as an OCI image, and return the manifest's digest."""
    blobs = directory / "blobs/sha256"
    blobs.mkdir(parents=True)

    def add_blob(kind, path):
        digest = run(["sha256sum", path]).stdout.split()[0]
        size = path.rename(blobs / digest).stat().st_size
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": f"sha256:{digest}", "size": size}

    def add_json_blob(kind, value):
        (directory / "new").write_text(json.dumps(value))
        return add_blob(kind, directory / "new")

    run(["tar", "-cf", directory / "new", "--exclude=./.singularity.d", "--owner=0", "--group=0", "-C", root, "."])
    layer = add_blob("layer.v1.tar", directory / "new")
    architecture = run(["dpkg", "--print-architecture"]).stdout.strip()
    config = {"architecture": architecture, "os": "linux", "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]}}
    config["config"] = settings or {"Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]}
    manifest = {"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "layers": [layer]}
    entry = add_json_blob("manifest.v1+json", manifest | {"config": add_json_blob("config.v1+json", config)})
    (directory / "index.json").write_text(json.dumps({"schemaVersion": 2, "manifests": [entry]}))
    (directory / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return entry["digest"]


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def serve_registry(storage, *, htpasswd=None):
    port = find_free_port()
    config = {"version": "0.1", "storage": {"filesystem": {"rootdirectory": str(storage)}}}
    config["http"] = {"addr": f"127.0.0.1:{port}"}
    if htpasswd:
        config["auth"] = {"htpasswd": {"realm": "test", "path": str(htpasswd)}}
    path = storage / f"{port}.yml"
    path.write_text(json.dumps(config))

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(
        ["docker-registry", "serve", path], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(is_listening)
            yield port
        finally:
            server.kill()


class Proxy(socketserver.ThreadingTCPServer):
    """Drops each connection while `is_down`. Stalls halfway through the image until `resumed` is set."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _ProxyHandler)
        self.target, self.port, self.bytes_sent, self.is_down = port, self.server_address[1], 0, False
        self.stalled, self.resumed = threading.Event(), threading.Event()
        self.resumed.set()
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        if proxy.is_down:
            return
        with socket.create_connection(("127.0.0.1", proxy.target)) as upstream, contextlib.suppress(OSError):
            threading.Thread(target=self.send_requests, args=[upstream], daemon=True).start()
            while data := upstream.recv(1 << 20):
                proxy.bytes_sent += len(data)
                if proxy.bytes_sent > 20_000_000 and not proxy.resumed.is_set():
                    proxy.stalled.set()
                    proxy.resumed.wait()
                self.request.sendall(data)

    def send_requests(self, upstream):
        with contextlib.suppress(OSError):
            while data := self.request.recv(65536):
                upstream.sendall(data)
