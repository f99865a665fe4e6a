"""Inspect libraries, networks and processes, for pytorch-doctor, job-stacks and the easyblocks."""
