"""What the benchmarks share: the device, timing, the card's limits, and tables.

A figure is the median of replays of one CUDA graph. Give it calls that rotate over inputs which together exceed the
L2 cache, so that weights come from device memory, as they do in a real model.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], Any]
_MAX_REPLAYS = 15
_MIN_REPLAYS = 3
_MAX_IDLE_BYTES = 16 << 30


@functools.cache
def device() -> torch.device:
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA device.")
    return torch.empty(0, device="cuda").device


def is_dry_run() -> bool:
    """Whether this run only finds which kernels are needed. Peers must be left out of it."""
    return device().type == "meta"


def card() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def copies_to_exceed_l2(input_bytes: int, most: int = 64) -> int:
    """How many copies of an input to rotate over."""
    l2_bytes = torch.cuda.get_device_properties(device()).L2_cache_size
    return max(2, min(most, -(-3 * l2_bytes // max(input_bytes, 1))))


def _graph_of(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not `torch.cuda.graph`: it always empties the allocator's cache, which takes longer than most measurements.
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _MAX_IDLE_BYTES:
        torch.cuda.empty_cache()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _replay_microseconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(200_000)  # keeps the GPU busy while the host queues the replay, so no launch delay is timed
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def compare(contenders: Mapping[str, Sequence[Call]], seconds: float = 0.1) -> dict[str, float]:
    """Microseconds a call for each contender, each given about `seconds` of GPU time.

    They take turns, and the order reverses each round, so that none gets a cooler card than the others.
    """
    graphs = {name: _graph_of(calls) for name, calls in contenders.items()}
    slowest = max(_replay_microseconds(graph) for graph in graphs.values())  # also warms each graph
    rounds = max(_MIN_REPLAYS, min(_MAX_REPLAYS, int(seconds * 1e6 / slowest)))
    times: dict[str, list[float]] = {name: [] for name in graphs}
    order = list(graphs)
    for _ in range(rounds):
        for name in order:
            times[name].append(_replay_microseconds(graphs[name]) / len(contenders[name]))
        order.reverse()
    return {name: statistics.median(each) for name, each in times.items()}


def microseconds(calls: Sequence[Call], seconds: float = 0.1) -> float:
    """GPU time of one of `calls`, on average."""
    return compare({"": calls}, seconds)[""]


def host_microseconds(call: Call, calls: int = 100) -> float:
    """Host time of one eager call. The calls are too few to fill the launch queue, so none waits for the GPU."""
    call()
    times = []
    for _ in range(0 if is_dry_run() else 41):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        times.append((time.perf_counter() - start) * 1e6 / calls)
    torch.cuda.synchronize()
    return statistics.median(times or [1.0])


@functools.cache
def read_rate() -> float:
    """Bytes a microsecond that the card reads from its memory."""
    x = torch.randn(2**29, device=device())
    return x.nbytes / microseconds([x.sum] * 2, seconds=0.02)


@functools.cache
def matmul_rate(dtype: torch.dtype = torch.bfloat16) -> float:
    """Operations a microsecond of cuBLAS on random 8192 x 8192 matrices, in bf16 or E4M3."""
    size = 8192
    a, b = (torch.randn(size, size, device=device(), dtype=torch.bfloat16).to(dtype) for _ in range(2))
    one = torch.ones((), device=device())

    def product() -> torch.Tensor:
        return a @ b.T if dtype == torch.bfloat16 else torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16)

    return 2 * size**3 / microseconds([product] * 4, seconds=0.05)


def floor_microseconds(bytes_read: float, operations: float = 0, dtype: torch.dtype = torch.bfloat16) -> float:
    """The time that this card's memory or its tensor cores need, whichever is longer."""
    return max(bytes_read / read_rate(), operations / matmul_rate(dtype) if operations else 0)


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(values)


class Table:
    """A Markdown table, printed row by row so that an interrupted run keeps its results.

    `columns` maps each heading to its format, such as ".1f". A cell of None is left blank.
    """

    def __init__(self, columns: Mapping[str, str], first_width: int = 24) -> None:
        self._formats = list(columns.values())
        self._widths = [max(len(name), 8 if index else first_width) for index, name in enumerate(columns)]
        self._print(list(columns))
        self._print(["-" * width for width in self._widths])

    def row(self, *cells: object) -> None:
        formats = zip(cells, self._formats, strict=True)
        self._print(["" if cell is None else format(cell, spec) for cell, spec in formats])

    def _print(self, cells: Sequence[str]) -> None:
        padded = [cell.rjust(width) for cell, width in zip(cells, self._widths, strict=True)]
        print("|", " | ".join([cells[0].ljust(self._widths[0]), *padded[1:]]), "|", flush=True)
