"""Spawn one child Python after another, as a DataLoader does, until the file `stop` appears."""

import multiprocessing
import os
import time


def import_torch():
    import torch.late

    print(torch.late.VALUE, flush=True)


if __name__ == "__main__":
    stopping = False
    while not stopping:
        stopping = "stop" in os.listdir()
        child = multiprocessing.get_context("spawn").Process(target=import_torch)
        child.start()
        child.join()
        assert child.exitcode == 0
        open("ready", "w").close()
        time.sleep(0 if stopping else 10)
