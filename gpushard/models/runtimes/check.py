"""The worker of `gpus --check`. It tries one runtime, and writes the fault to a descriptor."""

import os
import sys

from gpushard.models.runtimes import runtime_table

if __name__ == "__main__":
    (runtime,) = (one for one in runtime_table.RUNTIMES if one.name == sys.argv[1])
    fault = runtime_table.try_out(runtime, "float32")
    os.write(int(sys.argv[2]), (fault or "").encode(errors="replace"))
    os._exit(1 if fault else 0)
