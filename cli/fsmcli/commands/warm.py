"""`lmfe-compile warm`"""

import time
from typing import Annotated

from typer import Option

from fsmcli import terminal


def warm_kernels(
    torch: Annotated[
        bool, Option("--torch", help="Also compile the kernels that mask torch logits on a CPU.")
    ] = False,
) -> None:
    """Compile and cache the numba kernels for this machine, so that later runs start faster."""
    from fsmcompile import warm_up

    start_time = time.perf_counter()
    warm_up()
    if torch:
        try:
            from fsmruntime.torch.backend import load_kernels

            load_kernels()
        except ModuleNotFoundError as error:
            terminal.exit_with_error(f"--torch needs {error.name}; install lmfe-compile[torch]")
    terminal.print_stderr_line(
        f"The kernels are ready, in {time.perf_counter() - start_time:.1f} s."
    )
