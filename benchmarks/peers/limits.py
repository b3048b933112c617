"""What this CPU can do at best, by NumPy's and PyTorch's libraries. Prints one JSON object."""

import functools
import json
import operator

import numpy as np
import torch
from stopwatch import time_calls

SIDE, TALL = 2048, 2**17


def least_seconds(a: np.ndarray | torch.Tensor, b: np.ndarray | torch.Tensor) -> float:
    return min(time_calls(functools.partial(operator.matmul, a, b), 8)["seconds"])


def main() -> None:
    square, gigabyte = np.ones((SIDE, SIDE), np.float32), np.ones((TALL, SIDE), np.float32)
    tensor = torch.from_numpy(square)
    squares = {"float32": [square, tensor]}
    if torch.cpu._is_avx512_bf16_supported():
        squares["bfloat16"] = [tensor.bfloat16()]
    flops = {
        precision: 2 * SIDE**3 / min(least_seconds(x, x) for x in own)
        for precision, own in squares.items()
    }
    reading = least_seconds(gigabyte, square[0]), least_seconds(torch.tensor(gigabyte), tensor[0])
    print(json.dumps({"flops": flops, "bytes": gigabyte.nbytes / min(reading)}))


if __name__ == "__main__":
    main()
