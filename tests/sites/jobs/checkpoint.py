"""Wait for USR1 or TERM, then import, and save how often the kernel delivered the signal."""

import os
import signal
import time


def save_checkpoint(signal_number, _):
    signal.signal(signal_number, lambda *_: None)
    time.sleep(3)
    import sqlite3

    import torch.late

    # A cancelled srun forwards no more output, even from a program outside any container.
    with open("saved-" + os.environ["SLURM_PROCID"], "a") as file:
        print(sqlite3.__name__, torch.late.VALUE, len(os.read(reader, 100)), file=file)
    raise SystemExit


reader, writer = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(writer)
signal.signal(signal.SIGUSR1, save_checkpoint)
signal.signal(signal.SIGTERM, save_checkpoint)
open("ready-" + os.environ["SLURM_PROCID"], "w").close()
for _ in range(600):
    time.sleep(1)
