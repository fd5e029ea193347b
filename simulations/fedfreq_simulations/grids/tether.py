"""``python tether.py [COMMAND...]`` runs an agent of the raylet, or idles, until the raylet ends.

This is for Linux. Elsewhere Ray ends all of its processes by their process group or job.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1  # see prctl(2); the setting lasts across exec

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ["RAY_RAYLET_PID"]):
        sys.exit("the raylet has ended already")
    if command := sys.argv[1:]:
        os.execv(command[0], command)
    signal.pause()
