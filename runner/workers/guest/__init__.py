"""The code that runs in the same process as a user's function, even in another interpreter.

A guest is a child process of a worker: a preparer, or a Python worker with --interpreter. `serving`
is a guest's main program, and `exchange` defines its messages. A Python worker in gpushard's own
interpreter also uses `loading`, `values`, `writes` and `errors`.

Every module here must run on Python 3.7, and may import nothing from the rest of gpushard.
"""
