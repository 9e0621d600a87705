"""The worker kind that runs a command. Start at `command_worker`.

`path_placeholders` and `text_placeholders` fill in the command's arguments, `scratch` stages its
input, and `output_checks` verifies its output.
"""
