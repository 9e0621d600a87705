"""The program's entry. It imports nothing else until Ctrl-C can no longer print a traceback."""

import signal


def main() -> None:
    # Until `cli` sets its own handlers, nothing needs cleaning up, so the signal may just end us.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from gpushard import cli

    cli.main()


if __name__ == "__main__":
    main()
