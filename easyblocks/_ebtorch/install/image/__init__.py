"""Obtain, run and inspect an image, and resolve the host libraries that it needs."""
