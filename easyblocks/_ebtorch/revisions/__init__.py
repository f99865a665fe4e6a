"""The revisions of an installation: their store and garbage collection."""
