"""Extract the kernel caches that save-caches has archived."""

from .. import save_caches


def run() -> None:
    save_caches.main("restore")
