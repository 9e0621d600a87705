"""The worker kind that runs a command. Start at `command_worker`."""
