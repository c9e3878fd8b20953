"""A stand-in for the worker of `neve check`. It imports no torch, so that it starts at once."""

import os
import signal
import time

from neve.check.messages import Outcome, Started


def work_as_named(cases, send):
    for case in cases:
        send(Started(case))
        if case.sample == "abort":
            os.kill(os.getpid(), signal.SIGKILL)
        if case.sample == "hang":
            time.sleep(600)
        if case.sample == "raise":
            return send(Outcome(case, "failed", "an illegal memory access"))
        send(Outcome(case, "passed"))
