"""Check an all-reduce with mpi4py, and print which MPI library it used. Start it with srun or mpirun."""

import array
import os
import sys

from mpi4py import MPI

world = MPI.COMM_WORLD
# Large enough to leave the path for short messages.
data = array.array("q", [world.rank + 1]) * 2**18
world.Allreduce(MPI.IN_PLACE, data)
if set(data) != {world.size * (world.size + 1) // 2}:
    sys.exit(f"rank {world.rank}: the all-reduce gave a wrong sum")
with open("/proc/self/maps") as maps:
    library = next(line.split(None, 5)[5].strip() for line in maps if "/libmpi" in line)
version = " ".join(MPI.Get_library_version().replace(",", "\n").splitlines()[0].split())
os.write(1, f"rank {world.rank} of {world.size}: {os.uname().nodename}, {version}, {library}\n".encode())
