"""The code that runs beside a user's function, even in another interpreter.

`serving` answers calls there, in the messages of `exchange`. `loading` and `errors` serve a worker
in our own interpreter too. All must run on Python 3.7, and import nothing else of gpushard.
"""
