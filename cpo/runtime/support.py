"""What this machine lacks for a precision or for compiling, found before any model is loaded."""

import functools
import os

import torch

from cpo.errors import require


def check_precision(dtype: torch.dtype, device: torch.device) -> None:
    if dtype == torch.bfloat16 and device.type == "cuda":
        require(
            torch.cuda.is_bf16_supported(including_emulation=False),
            f"This GPU, {torch.cuda.get_device_name(device)}, has no bfloat16. Give --precision float16 or float32.",
        )


@functools.cache
def compiler_fault(device: torch.device) -> str:
    """Why torch.compile does not work here, or "" if it does. It needs a C compiler, and on a GPU also Triton."""
    from torch._inductor import config

    # By default every rank would start a compile worker for each of the machine's cores.
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
        config.compile_threads = max(1, config.decide_compile_threads() // ranks)
    try:
        torch.compile(lambda x: 2 * x + 1)(torch.ones(8, device=device))
    except RuntimeError as error:
        reason = str(error).strip().splitlines()[0]
        return f"torch.compile does not work on this machine ({reason})"
    return ""


def check_compiler(device: torch.device) -> None:
    fault = compiler_fault(device)
    require(not fault, f"{fault}. Install a C++ compiler, and Triton for a GPU, or give --compile off.")
