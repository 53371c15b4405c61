"""The `spinwire` command."""

import signal
import sys

from ._native import command


def main() -> None:
    # Python's own handler would never get to run.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.exit(command([sys.executable, "-P", "-m", "spinwire"], sys.argv[1:]))


if __name__ == "__main__":
    main()
