"""The signals that stop the server."""

import signal
import sys


def get_stop_signals() -> list[signal.Signals]:
    """SIGHUP is left out if the process inherited it as ignored, as it does under `nohup`."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


def get_exit_status(signal_number: int) -> int:
    """Return the status that a shell reports for a process that this signal terminated."""
    return 128 + signal_number
