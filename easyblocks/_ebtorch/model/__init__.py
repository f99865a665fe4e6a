"""Data types and shared rules. This package imports only itself and the standard library of Python 3.6."""
