"""Estimates a compiled GPU program's time from its text.

Each kernel takes the longer of its arithmetic and its memory traffic, plus a launch. A loop of
unknown length counts once. Communication is counted apart, since XLA overlaps most of it.
"""

import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple


class Rates(NamedTuple):
    """What a device sustains: FLOPs a second, bytes a second, and seconds."""

    products: float
    float32_products: float
    attention: float
    memory: float
    link: float
    launch: float


H100 = Rates(720e12, 50e12, 300e12, 2.5e12, 350e9, 3e-6)
"""Fitted to training steps on one card. The link's rate is not measured."""


class Kernel(NamedTuple):
    kind: str
    """`products`, `attention`, `communication` or `other`."""
    launches: int
    bytes: int
    flops: float

    def seconds(self, rates: Rates) -> float:
        if self.kind == "communication":
            return self.bytes / rates.link
        rate = getattr(rates, self.kind.replace(" ", "_"), math.inf)
        return max(self.flops / rate, self.bytes / rates.memory) + self.launches * rates.launch


class _Array(NamedTuple):
    dtype: str
    shape: list[int]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.shape) * (int(bits[0]) if bits else 8) // 8


class _Instruction(NamedTuple):
    opcode: str
    results: list[_Array]
    operands: list[str]
    attributes: str
    is_root: bool

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    def attribute(self, pattern: str) -> str:
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""


_Computation = dict[str, _Instruction]
_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%(\S+) = (.+?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"\b(pred|bf16|[fsu]\d\w*)\[([\d,]*)\]")
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_COLLECTIVES = "all-", "reduce-scatter", "collective-"


def kernels(hlo: str) -> list[Kernel]:
    computations: dict[str, _Computation] = {}
    current: _Computation = {}
    for line in hlo.splitlines():
        if header := _HEADER.fullmatch(line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif found := _INSTRUCTION.fullmatch(line):
            root, name, types, opcode, operands, attributes = found.groups()
            results = [_Array(dtype, json.loads(f"[{n}]")) for dtype, n in _ARRAY.findall(types)]
            names = re.findall(r"%([\w.-]+)", operands)
            current[name] = _Instruction(opcode, results, names, attributes, bool(root))
    return list(_kernels_of(computations, "ENTRY", 1))


def _kernels_of(computations: dict[str, _Computation], name: str, times: int) -> Iterator[Kernel]:
    body = computations[name]
    for step in body.values():
        called = step.attribute(r"(?:calls|body)=%([\w.-]+)")
        if step.opcode in _NO_KERNEL or step.opcode.endswith("-done"):
            continue
        if step.opcode == "while":
            trips = int(step.attribute(r'known_trip_count":\{"n":"(\d+)') or 1)
            yield from _kernels_of(computations, called, times * trips)
        elif step.opcode == "async-start":
            yield from _kernels_of(computations, called, times)
        elif "dynamic_slice_fusion" in step.attributes:  # a library call on slices, which are free
            yield from (k for k in _kernels_of(computations, called, times) if k.kind != "other")
        elif step.opcode.startswith("fusion"):
            yield Kernel("other", times, times * _fusion_bytes(computations[called]), 0)
        else:
            kind, moved, flops = _cost(step, [body[operand] for operand in step.operands])
            yield Kernel(kind, times, times * moved, times * flops)


def _cost(step: _Instruction, operands: list[_Instruction]) -> tuple[str, int, float]:
    read = sum(operand.bytes for operand in operands)
    flops: float
    if "__cublas" in step.attributes:
        left, result = operands[0].results[0], step.results[0]
        summed = json.loads(step.attribute(r'"lhs_contracting_dimensions":(\[.*?\])'))
        flops = 2 * math.prod(result.shape) * math.prod(left.shape[int(axis)] for axis in summed)
        return "float32 products" if left.dtype == "f32" else "products", read + result.bytes, flops
    if "__cudnn$fmha" in step.attributes:
        keys = int(json.loads(step.attribute(r'"dimensions": ?(\[.*?\])'))[3])
        products = 5 if "Backward" in step.attributes else 2
        share = 0.5 if "CAUSAL" in step.attributes else 1
        flops = 2 * products * share * math.prod(operands[0].results[0].shape) * keys
        return "attention", read + step.bytes, flops
    if step.opcode.startswith("all-reduce"):  # a reduce-scatter, and then an all-gather
        return "communication", 2 * read, 0
    if step.opcode.startswith(_COLLECTIVES):
        gathered = step.bytes - (read if step.opcode == "all-gather-start" else 0)
        return "communication", max(read, gathered), 0
    return "other", read + step.bytes, 0


def _fusion_bytes(body: _Computation) -> int:
    """A fusion reads only the slices that it takes, and updates a slice in place."""

    def uses(name: str) -> Iterator[tuple[str, _Instruction]]:
        """Each instruction that reads a value, and its opcode if that is its first operand."""
        for own, step in body.items():
            if name in step.operands and step.opcode == "bitcast":
                yield from uses(own)
            elif name in step.operands:
                yield step.opcode if step.operands[0] == name else "", step

    total = next(step.bytes for step in body.values() if step.is_root)
    for name, parameter in body.items():
        if parameter.opcode == "parameter":
            found = list(uses(name))
            opcodes = {opcode for opcode, _ in found}
            if opcodes == {"dynamic-update-slice"}:
                total += sum(body[step.operands[1]].bytes for _, step in found) - parameter.bytes
            elif opcodes <= {"slice", "dynamic-slice", "gather"}:
                total += min(parameter.bytes, sum(step.bytes for _, step in found))
            else:
                total += parameter.bytes
    return total
