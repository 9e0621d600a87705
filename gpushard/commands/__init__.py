"""The commands, one to a module. They combine the splitter, the runner and the merger.

Start at `run`. `options` gathers the option groups into the request that `run` takes.
`command_line` turns the same groups into flags, and `help_pages` lays out their help.
"""
