"""Build empty CUDA libraries, under which the real CUDA provider of onnxruntime-gpu can be loaded.

The provider then checks its options and places a model's nodes, but computes no numbers. Copies to
and from the "card" are real. Usage: python onnx_card.py, in the folder for the libraries.
`make onnx-card` installs onnxruntime-gpu.
"""

import re
import subprocess
from pathlib import Path

PACKAGES = Path(__file__).resolve().parents[3] / "build/onnxruntime-gpu"
PROVIDER = PACKAGES / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
CUDNN = "libcudnn.so.9"

ALLOCATE = "(void **address, size_t size) { return posix_memalign(address, 256, size) ? 2 : 0; }"
COPY = "(void *target, void *source, size_t size) { memmove(target, source, size); return 0; }"
GIVE_ZERO = "(int *number) { *number = 0; return 0; }"
GIVE_HANDLE = "(long *handle) { *handle = 1; return 0; }"
#: The functions that must do more than succeed.
DEFINITIONS = {
    "cudaGetDeviceCount": "(int *count) { *count = 1; return 0; }",
    "cudaGetDevice": GIVE_ZERO,
    "cudaMalloc": ALLOCATE,
    "cudaMallocHost": ALLOCATE,
    "cudaMemcpy": COPY,
    "cudaMemcpyAsync": COPY,
    "cudaMemGetInfo": "(size_t *unused, size_t *total) { *unused = *total = 1L << 34; return 0; }",
    "cudaStreamIsCapturing": "(void *stream, int *state) { *state = 0; return 0; }",
    "cudaGetDeviceProperties": """(int *fields) {
        for (int number = 72; number < 200; number++) fields[number] = 1024;
        fields[77] = 32;  /* the size of a warp */
        fields[90] = 9;  /* the compute capability is 9.0 */
        fields[91] = 0;
        return 0;
    }""",
    "cudaGetErrorString": '() { return (long) "simulated"; }',
    "cublasCreate_v2": GIVE_HANDLE,
    "cublasLtCreate": GIVE_HANDLE,
    "cudnnCreate": GIVE_HANDLE,
    "cudnnGetVersion": "() { return 91900; }",
}


def build(library, functions, *, is_versioned):
    lines = ["#include <stdlib.h>", "#include <string.h>"]
    lines += [f"long {name}{DEFINITIONS.get(name, '() { return 0; }')}" for name in functions]
    command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{library}", "-o", library]
    if is_versioned:
        command.append("-Wl,--default-symver")
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


def main():
    undefined = subprocess.check_output(["nm", "-D", "--undefined-only", PROVIDER], text=True)
    dynamic_section = subprocess.check_output(["readelf", "-d", PROVIDER], text=True)
    for library in re.findall(r"\[(libcu\S+)\]", dynamic_section):
        is_versioned = not library.startswith("libcuda.")
        version = re.escape(f"@{library}") if is_versioned else ""
        functions = re.findall(rf" (_*cu\w+){version}$", undefined, re.MULTILINE)
        build(library, functions, is_versioned=is_versioned)
    # The provider opens cuDNN by itself, so those functions' names are only strings in its file.
    names = set(re.findall(rb"cudnn[A-Z]\w+(?=\0)", PROVIDER.read_bytes()))
    build(CUDNN, map(bytes.decode, names), is_versioned=False)


if __name__ == "__main__":
    main()
