"""Inspect, search and remove the modules that a site has installed."""
