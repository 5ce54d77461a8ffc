"""`torch.compile` and CUDA graphs. On small images, kernel launch overhead dominates."""

import functools
import os
from collections.abc import Callable, Iterable
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor, nn

_CAPTURE_LOCK = Lock()  # torch allows one capture at a time per process.


def is_compile_enabled() -> bool:
    """Return whether `STEDIT_COMPILE=1` enables compiled blocks and CUDA graphs."""
    return os.environ.get("STEDIT_COMPILE") == "1"


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Compile each block's `forward`, without its hooks. Identical blocks share a compilation."""
    for block in blocks:
        block.forward = torch.compile(block.forward)


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    output: Tensor


class CudaGraphRunner:
    """A wrapper that captures one CUDA graph of `function` per set of input shapes and replays it.

    On a CPU, or unless `is_compile_enabled()`, it calls `function` directly. `function` must depend
    only on its arguments and never synchronize with the GPU. The runner is not thread-safe.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function
        self._graphs: dict[tuple[torch.Size, ...], _CapturedGraph] = {}

    @torch.inference_mode()
    def __call__(self, *inputs: Tensor) -> Tensor:
        if not (inputs[0].is_cuda and is_compile_enabled()):
            return self._function(*inputs)
        with torch.cuda.device(inputs[0].device):
            shapes = tuple(x.shape for x in inputs)
            if shapes not in self._graphs:
                with _CAPTURE_LOCK:
                    self._graphs[shapes] = self._capture_graph([x.clone() for x in inputs])
            captured = self._graphs[shapes]
            for static_input, value in zip(captured.inputs, inputs, strict=True):
                static_input.copy_(value)
            captured.graph.replay()
            return captured.output.clone()

    def _capture_graph(self, inputs: list[Tensor]) -> _CapturedGraph:
        self._function(*inputs)  # Warm up: compilation and kernel loading cannot be captured.
        # The graphs never run concurrently, so all share the first one's memory pool.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        stream = _get_capture_stream(inputs[0].device)
        # A server's other threads may use the GPU during the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            output = self._function(*inputs)
        return _CapturedGraph(graph, inputs, output)


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one capture stream of `device`: freed memory is reused only on its own stream."""
    return torch.cuda.Stream(device)
