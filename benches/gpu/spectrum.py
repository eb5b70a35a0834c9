"""The baseline of `spectrum/stream`: window, FFT, power and a running sum in CuPy, from pinned blocks.

Usage: spectrum.py BLOCK SIZE

BLOCK is a file of i16 samples. Each line of standard input has a number of blocks and of streams. The
answer is the time for those blocks, and the total power in each bin.
"""

import json
import sys
import time

import cupy
import cupyx
import numpy

POWER = cupy.ElementwiseKernel("complex64 z", "float32 power", "power = norm(z)", "power")


def main() -> None:
    size = int(sys.argv[2])
    samples = numpy.fromfile(sys.argv[1], numpy.int16).reshape(-1, size)
    block = cupyx.empty_like_pinned(samples)
    block[:] = samples
    window = cupy.asarray(numpy.hanning(size + 1)[:-1], cupy.float32)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    inputs = [cupy.empty(block.shape, block.dtype) for _ in streams]
    powers = [cupyx.empty_pinned(size // 2 + 1, numpy.float32) for _ in streams]
    print(json.dumps(cupy.__version__), flush=True)
    for line in sys.stdin:
        blocks, lanes = json.loads(line)
        totals = cupy.zeros((lanes, size // 2 + 1))
        cupy.cuda.Device().synchronize()
        start = time.perf_counter()
        for number in range(blocks):
            lane = number % lanes
            with streams[lane]:
                inputs[lane].set(block)
                power = POWER(cupy.fft.rfft(inputs[lane] * window)).sum(0)
                totals[lane] += power
                power.get(out=powers[lane], blocking=False)
        cupy.cuda.Device().synchronize()
        print(json.dumps([(time.perf_counter() - start) * 1e6, totals.sum(0).tolist()]), flush=True)


if __name__ == "__main__":
    main()
