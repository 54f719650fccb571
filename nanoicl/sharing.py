"""Let two runs share the processor's cores, on Linux.

Between two operations, torch's idle threads spin for milliseconds, so as to be ready at once. That
is fastest on a quiet machine. But beside another program they spin on the very cores that the
working threads need, and a run gets ten times slower.

GNU OpenMP reads its settings only once, when torch is imported. But it cuts the spin short whenever
it has more threads than the process has cores (see GOMP_SPINCOUNT in its manual). So while the
machine is crowded, we keep a spare thread asleep for each. They do no work, so no number changes.
"""

import contextlib
import ctypes
import os
import threading
import time
from pathlib import Path

import torch

LOOK = 0.1  # the seconds for which we watch, to see whether the machine is crowded
YIELD = 3.0  # and for which we then give way, before we look again
MOST_CORES = 32  # OpenMP ends the process if it cannot start a thread, so we never ask for more.


def start() -> None:
    user_has_chosen = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if user_has_chosen or not Path("/proc/self/schedstat").exists():
        return
    openmp = ctypes.CDLL(torch._C.__file__)  # This also finds the libraries that torch links.
    cores = len(os.sched_getaffinity(0))  # ours, which on a cluster are few of the machine's
    if hasattr(openmp, "GOMP_parallel") and 1 < cores <= MOST_CORES:
        threading.Thread(target=watch, args=[openmp, cores], daemon=True).start()


def watch(openmp: ctypes.CDLL, cores: int) -> None:
    while True:
        before = seconds_kept_waiting()
        time.sleep(LOOK)
        if seconds_kept_waiting() - before > 0.4 * LOOK:
            owner = threading.Thread(target=keep_spare_threads, args=[openmp, cores], daemon=True)
            owner.start()
            owner.join()


def seconds_kept_waiting() -> float:
    """For how long, in all, this process's threads have been ready to run but without a core."""
    nanoseconds = 0
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError):  # That thread has just ended.
            nanoseconds += int(Path(f"/proc/self/task/{thread}/schedstat").read_text().split()[1])
    return nanoseconds / 1e9


def keep_spare_threads(openmp: ctypes.CDLL, cores: int) -> None:
    """A team of threads calls free(NULL), which does nothing. It sleeps until its owner ends."""
    if torch.get_num_threads() > 1:  # A lone thread never spins.
        openmp.GOMP_parallel(openmp.free, None, cores, 0)
    time.sleep(YIELD)
