"""A fallback for images that lack Python's own ensurepip, which takes precedence on sys.path."""

from _ebtorch.startup.ensurepip import bootstrap, version

__all__ = ["bootstrap", "version"]

if __name__ == "__main__":
    bootstrap()
