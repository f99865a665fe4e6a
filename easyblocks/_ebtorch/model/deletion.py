"""The rule for deleting files that programs may use: mark them for deletion, wait, then delete them.

It applies to revisions, removed modules and users' packed packages. Slurm can only extend the wait. An empty queue
proves nothing about another cluster that mounts the file system, a cluster that is down, or another login node.
"""

import time
from typing import AbstractSet, Mapping

from . import jobs

WAIT_DAYS = 14


class DeletionPolicy:
    """Queries Slurm at most once. `ignore_jobs` skips both the query and the wait."""

    def __init__(self, env: "Mapping[str, str]", *, ignore_jobs: bool = False, current_user_only: bool = False) -> None:
        self.ignore_jobs = ignore_jobs
        self._env, self._current_user_only = env, current_user_only
        self._jobs: list[jobs.Job] | None = None
        self._query_error = ""

    def list_jobs(self) -> "list[jobs.Job]":
        if self._jobs is None:
            self._jobs = []
            if not self.ignore_jobs:
                try:
                    self._jobs = jobs.list_jobs(self._env, current_user_only=self._current_user_only)
                except jobs.JobQueryError as error:
                    self._query_error = str(error)
        return self._jobs

    def find_blocker(self, marked_at: float, job_ids: "AbstractSet[str]" = frozenset()) -> str:
        """Return "stays, because ..." for files that were marked at `marked_at`, or '' if the wait is over.

        `job_ids` are the jobs that existed then. They are matched by ID because a requeue resets the submit time.
        """
        if self.ignore_jobs:
            return ""
        older_jobs = [job for job in self.list_jobs() if job.submit_time <= marked_at or job.job_id in job_ids]
        if self._query_error:
            return f"stays, because jobs may use it, and Slurm cannot say which: {self._query_error}"
        if older_jobs:
            return f"stays, because these jobs are old enough to use it: {jobs.format_jobs(older_jobs)}"
        deadline = marked_at + WAIT_DAYS * 86400
        if time.time() < deadline:
            date = time.strftime("%Y-%m-%d %H:%M", time.localtime(deadline))
            return f"stays until {date}, because programs on other clusters or login nodes may use it"
        return ""
