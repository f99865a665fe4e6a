"""Synchronize the output directory with a plan."""
