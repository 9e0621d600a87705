"""Find the files that a worker depends on, without running any of it.

Discovery may add a file that does not matter. It never drops one, by its name, size or absence.
`command_files` reads a command, `imports` a script, and `fingerprint` a function's captured values.
`words` turns what they find into dependencies.
"""
