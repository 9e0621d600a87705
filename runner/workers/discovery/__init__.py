"""Find the files that a worker depends on, without running any of the worker's code.

Discovery may include a file that does not matter. It never leaves out a file because of its name or
size, or because the file does not exist yet.

`command_files` examines a command, `scripts` and `imports` examine the scripts that it calls, and
`fingerprint` examines the values that a function captures. They produce dependencies, and "words":
strings that may or may not be paths. The module `words` turns those strings into dependencies too.
"""
