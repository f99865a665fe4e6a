"""Plan a build for each cell of a matrix."""
