"""Find out, without running a command, which of its arguments will be interpreted as code.

`programs` knows how common programs treat their arguments. `shell_syntax` parses a shell script,
and `shell_flow` follows a placeholder's text through the parsed script.
"""
