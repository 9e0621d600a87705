"""A module for each command. They put the splitter, the runner and the merger together.

Start at `run`. `options` gathers the groups of options into its request, and `command_line` turns
the same groups into the flags that the user types.
"""
