"""What PyTorch reads from the environment. A worker sets it before it imports PyTorch."""

import os

WORKSPACE_BYTES = 32 << 20  # what cuBLAS's manual recommends for Hopper

_DEFAULTS = {
    "CUBLASLT_WORKSPACE_SIZE": str(WORKSPACE_BYTES >> 10),  # in KiB; PyTorch's own choice is 1 MiB
    "TORCH_CPP_LOG_LEVEL": "ERROR",  # or it warns that choosing a BLAS library is experimental
    # Our workers already fill the cores. Inductor's own pool also comes with a progress bar, which holds a semaphore
    # even when it is not shown, and Python reports that as leaked when the worker is ended.
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TORCHINDUCTOR_AUTOTUNE_NUM_CHOICES_DISPLAYED": "0",
    "TORCHINDUCTOR_MAX_AUTOTUNE_REPORT_CHOICES_STATS": "0",
}


def set_environment() -> None:
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
