"""Ranks, GPU visibility and schedulers. The launcher and the commands both use this package."""
