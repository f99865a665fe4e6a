"""The text of a module file."""
