"""The program that `gpus --check` runs to test one runtime on one device.

Its arguments are the runtime's name and a file descriptor. If the test fails, the program writes
the reason to that descriptor and exits with status 1.
"""

import os
import sys

from gpushard.models.runtimes import runtime_table

if __name__ == "__main__":
    (runtime,) = (runtime for runtime in runtime_table.RUNTIMES if runtime.name == sys.argv[1])
    fault = runtime_table.find_fault(runtime, "float32")
    os.write(int(sys.argv[2]), (fault or "").encode(errors="replace"))
    os._exit(1 if fault else 0)
