"""Compiles every Triton kernel to machine code for a compute capability. It needs no GPU.

    python -m tests.runtime.torch.compile_kernels 90

It uses whichever Triton comes first on the path. It fails if a kernel would be compiled after its
warm-up, if the mask kernel does not store 16 bytes at a time, or if the backend's direct launch of
a compiled kernel gives the driver other arguments than Triton's own launch does.
"""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from fsmcompile import compile_regex
from fsmcompile.inspection import BYTE_VOCABULARY
from fsmruntime.torch import DeviceTables
from fsmruntime.torch.backend import LOGIT_DTYPES
from fsmruntime.torch.request_layout import STEP_DTYPES, StepLayout
from fsmruntime.torch.requests import DeviceRequests


def install_fake_device(capability):
    """Return a list that receives each launch's kernel and arguments, in place of a driver."""
    launches = []

    def describe_argument(argument):
        if isinstance(argument, torch.Tensor):
            return argument.dtype, argument.shape, argument.stride()
        return argument if isinstance(argument, int | tuple) else type(argument)

    def load_kernel(kernel):
        kernel._run = lambda *arguments: launches.append(
            (kernel, *map(describe_argument, arguments))
        )

    CompiledKernel._init_handles = load_kernel
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    return launches


def run_steps(tables, requests, prepare_step):
    """Take steps of varied sizes, strides and alignments, and call `prepare_step` before each."""
    states = tables.start([0] * 33)[1:]
    step = StepLayout(*(torch.zeros(33, dtype=dtype)[1:] for dtype in STEP_DTYPES))
    prepare_step()
    tables.advance(states[::2], states[:16])
    for dtype in LOGIT_DTYPES:
        prepare_step()
        tables.mask_logits(torch.empty(32, 8192, dtype=dtype), states)
        requests.mask_logits(torch.empty(32, 257, dtype=dtype), step)
        prepare_step()
        tables.mask_logits(torch.empty(32, 10_001, dtype=dtype)[:, 1::2], states, states)


def check_kernels(capability):
    launches = install_fake_device(capability)
    tables = DeviceTables([compile_regex("a+", BYTE_VOCABULARY)], backend="triton")
    history = torch.zeros(64, 33, dtype=torch.int32)
    requests = DeviceRequests(history, history[:, 0].clone(), (64, 257), 1 << 20, "triton")
    kernels = {kernel for kernel, *_ in launches}
    assert len(kernels) == 4 + len(LOGIT_DTYPES)
    for kernel in kernels:
        assert f".target sm_{capability}" in kernel.asm["ptx"] and kernel.asm["cubin"]
        assert kernel.name != "mask_tokens" or "st.global.v4.b32" in kernel.asm["ptx"]

    def forget_kernels():
        for owner in (tables, requests):
            owner._backend._compiled_kernels.clear()

    launches.clear()
    run_steps(tables, requests, lambda: None)
    direct_launches = launches.copy()
    launches.clear()
    run_steps(tables, requests, forget_kernels)
    assert launches == direct_launches
    assert {kernel for kernel, *_ in launches} == kernels
    print(f"Triton {triton.__version__} compiles {len(kernels)} kernels for sm_{capability}")


if __name__ == "__main__":
    check_kernels(int(sys.argv[1]))
