"""Query registries and package indexes, and maintain the lock file of a matrix."""
