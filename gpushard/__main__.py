"""The program's entry point."""

import gc
import signal


def main() -> None:
    """Run the command line."""
    # Make Ctrl-C during the imports end the process without a traceback. Nothing needs cleaning up
    # until `cli` has installed its own handlers.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # The imports make many objects and no garbage, so collections would only slow them down.
    gc.disable()
    from gpushard import cli

    gc.freeze()
    gc.enable()
    cli.main()


if __name__ == "__main__":
    main()
