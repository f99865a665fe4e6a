"""Read a matrix, and expand it into cells with their settings."""
