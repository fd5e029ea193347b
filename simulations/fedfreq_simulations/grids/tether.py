"""``python tether.py [PORT COMMAND...]`` stands in for an agent of the raylet, and ends with it.

It idles until someone calls the port, and then becomes the agent. The raylet calls again.
This is for Linux. Elsewhere Ray ends all of its processes by their process group or job.
"""

import ctypes
import os
import select
import signal
import socket
import sys
from contextlib import suppress

_PR_SET_PDEATHSIG = 1  # see prctl(2); the setting lasts across exec

if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(os.environ["RAY_RAYLET_PID"]):
        sys.exit("the raylet has ended already")
    if command := sys.argv[2:]:
        with suppress(OSError), socket.create_server(("127.0.0.1", int(sys.argv[1]))) as server:
            select.select([server], [], [])
            os.execv(command[0], command)  # which closes the socket
    signal.pause()
