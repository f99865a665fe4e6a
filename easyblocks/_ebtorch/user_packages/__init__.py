"""Pack and unpack the package directory of a user."""
