"""Shows calls in `torch.profiler`, each as a range from its start to its end."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

is_profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled


def begin_range(name: str, inputs: Sequence[Tensor]) -> Callable[[], None]:
    """Returns the function that ends it, which any thread may call, also after the profiler."""
    record = torch._C._autograd._record_function_with_args_enter(name, *inputs)
    ended: torch.futures.Future[None] = torch.futures.Future()
    # Through a future, the end runs with this thread's profiler, and keeps that alive until then.
    torch.ops.profiler._call_end_callbacks_on_jit_fut(record, ended)
    return lambda: ended.set_result(None)
