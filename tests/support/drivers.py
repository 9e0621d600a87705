"""Simulated NVIDIA drivers, for `patch_python`."""

NO_DRIVER = """
    import pynvml
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    pynvml.nvmlInit = fail
"""


SIMULATED_DRIVER = """
    import pynvml
    pynvml.nvmlInit = pynvml.nvmlShutdown = lambda: None
    pynvml.nvmlDeviceGetCount = lambda: 3
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: index
    pynvml.nvmlDeviceGetUUID = lambda index: f"GPU-{index}abc"
    pynvml.nvmlDeviceGetName = lambda index: "Simulated"
"""
