"""The baselines of the `expr` cases: PyTorch's own kernels, replayed as a CUDA Graph.

Each line of standard input names an operation, a type, the side of a square and a number of repeats. The
answer is the times of a graph of those repeats, and the sum of the result.
"""

import functools
import json
import sys
import time

import torch

RUNS = 5
TYPES = {"f32": torch.float32, "f16": torch.float16, "i8": torch.int8}


@functools.lru_cache(maxsize=1)
def recording(name: str, kind: str, side: int, repeats: int) -> tuple[torch.cuda.CUDAGraph, list[torch.Tensor]]:
    index = torch.arange(side * side, device="cuda")
    x, y = ((index % period - period // 2).to(TYPES[kind]) for period in (7, 5))
    out = torch.empty_like(x)
    operation = {
        "add": lambda: torch.add(x, y, out=out),
        "scale": lambda: torch.mul(x, 3, out=out),
        "sum": x.sum,
        "max": x.amax,
        "dot": lambda: torch.dot(x, y),
        "rows": lambda: x.view(side, side).sum(1),
        "columns": lambda: x.view(side, side).sum(0),
    }[name]
    operation()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [operation() for _ in range(repeats)]
    return graph, [results[-1], x, y]


def micros(graph: torch.cuda.CUDAGraph) -> float:
    start = time.perf_counter()
    graph.replay()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6


def main() -> None:
    print(json.dumps(torch.__version__), flush=True)
    for line in sys.stdin:
        graph, tensors = recording(*json.loads(line))
        times = [micros(graph) for _ in range(RUNS)]
        print(json.dumps([times, tensors[0].sum(dtype=torch.float64).item()]), flush=True)


if __name__ == "__main__":
    main()
