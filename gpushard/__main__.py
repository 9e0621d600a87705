"""The program's entry point."""

import signal


def main() -> None:
    """Run the command line."""
    # Make Ctrl-C during the imports end the process without a traceback. Nothing needs cleaning up
    # until `cli` has installed its own handlers.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from gpushard import cli

    cli.main()


if __name__ == "__main__":
    main()
