"""The utilities that every other layer uses: errors, messages, flags, files and processes.

Nothing here knows about jobs or formats. Start at `storage`, which has the file operations that
survive a kill, and at `flags`, which says how a flag is declared.
"""

from gpushard.base.errors import (
    AttemptError,
    ChangedError,
    DamagedError,
    Error,
    IncompleteError,
    InputError,
    StorageError,
    UsageError,
    reading,
    storage_errors,
)
