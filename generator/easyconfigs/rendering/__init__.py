"""Render values as the text of files."""
