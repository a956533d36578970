"""`python -m simcard CARD ARGUMENTS...` runs `python ARGUMENTS...` on a simulated card and reports its faults.

With no arguments, its exit status only says whether this machine can simulate a card.
"""

import ctypes
import os
import signal
import subprocess
import sys

import simcard
from simcard import state
from simcard.cards import card_named

SET_DEATH_SIGNAL = 1  # With it, the child ends even if this process is killed.


def main(name: str, *arguments: str) -> int:
    try:
        card_named(name)
    except ValueError as error:
        print(error, file=sys.stderr)
        return 2
    if reason := simcard.why_unavailable():
        print(f"Cannot simulate a card: {reason}.", file=sys.stderr)
        return 2
    os.environ[state.CARD] = name
    simcard.start()
    state.listen_to_children()
    prctl = ctypes.CDLL(None).prctl
    child = subprocess.Popen([sys.executable, *arguments], preexec_fn=lambda: prctl(SET_DEATH_SIGNAL, signal.SIGKILL))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The terminal sends Ctrl-C to the child as well.
    signal.signal(signal.SIGTERM, lambda number, frame: child.send_signal(number))
    status = child.wait()
    if simcard.faults:
        print("The simulated card noticed faults:", *simcard.faults, sep="\n  ", file=sys.stderr)
    return 128 - status if status < 0 else status or int(bool(simcard.faults))


sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else simcard.why_unavailable() is not None)
