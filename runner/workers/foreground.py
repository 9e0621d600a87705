"""The entry point of the worker's process for --debug, which has the user's terminal.

The only argument is a file that holds a `Setup`. The process computes shard 0, and then replaces
the file's content with its last reply.
"""

import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from gpushard.base import console, processes, storage
from gpushard.base.remote import downloads
from gpushard.runner import messages
from gpushard.runner.messages import Failed, Ready, Reply, Request
from gpushard.runner.workers import failures, guardian, main, terminal
from gpushard.runner.workers.attempt import attempt


def compute_first_shard(mailbox: Path) -> None:
    """Load the worker, compute the shard, and leave the outcome in `mailbox`."""
    setup = replace(messages.decode(mailbox.read_bytes()), log=os.devnull)
    scratch = storage.temporary(Path(setup.scratch or tempfile.gettempdir()).absolute())
    terminal.attach()
    guardian.adopt_orphans()

    def receive(reply: Reply) -> None:
        if isinstance(reply, Failed):
            mailbox.write_bytes(messages.encode(reply))
        elif isinstance(reply, Ready) and reply.note:
            console.relay(reply.note)

    try:
        if started := main.start(setup, processes.owner(), scratch, receive):
            context, worker = started
            try:
                receipt = attempt(context, worker, Request(0, None))
                assert receipt
                mailbox.write_bytes(messages.encode(messages.Done(receipt.to_json())))
            except (Exception, SystemExit) as error:
                receive(failures.describe(error, Path(os.devnull), log_start=0))
            finally:
                worker.close()
    finally:
        guardian.end_descendants()
        storage.remove(scratch)
        storage.remove(downloads.folder_beside(scratch))


if __name__ == "__main__":
    console.use_standard_error()
    compute_first_shard(Path(sys.argv[1]))
