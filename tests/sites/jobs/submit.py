#!/usr/bin/env python3
"""A batch script that submits another job, as submitit does."""

import subprocess

import torch

job_id = subprocess.check_output(
    ["sbatch", "--parsable", "--hold", "--job-name=second", "--wrap=true"], text=True
).strip()
name = subprocess.check_output(["squeue", "--noheader", "--format=%j", "--jobs", job_id], text=True).strip()
subprocess.check_call(["scancel", job_id])
print(__file__, torch.__version__, name)
