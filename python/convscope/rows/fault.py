"""The tensors of a call whose result was wrong, as a safetensors file that also holds its row."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from convscope.errors import InputError
from convscope.rows.row import Convolution
from convscope.values import files, schema
from convscope.values.problem import ELEMENT_BYTES, Problem

TENSORS_FILE = "tensors.safetensors"
MOST_TENSOR_BYTES = 2 * 2**30
MOST_HEADER_BYTES = 2**20
DTYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float64": "F64"}
OPERANDS = {
    "forward": ("input", "weight"),
    "backward_data": ("weight", "grad_output"),
    "backward_filter": ("input", "grad_output"),
}


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


def _shape(problem: Problem, name: str) -> tuple[int, ...]:
    shapes = {"input": problem.input, "weight": problem.weight, "bias": problem.output[1:2]}
    return shapes.get(name, problem.output)


def fault_bytes(row: Convolution, tensors: Mapping[str, bytes]) -> bytes:
    described = json.dumps(schema.to_document("fault", row))
    header: dict[str, Any] = {"__metadata__": {"convscope": described}}
    end = 0
    for name, data in tensors.items():
        place = (end, end := end + len(data))
        header[name] = _Entry(DTYPES[row.problem.dtype], _shape(row.problem, name), place)
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    return b"".join([len(text).to_bytes(8, "little"), text, *tensors.values()])


def is_fault(path: files.PathLike) -> bool:
    return os.path.isdir(path) or Path(path).suffix.lower() == Path(TENSORS_FILE).suffix


@dataclass(frozen=True)
class Fault:
    """A saved call. `spans` give the start and the length of each of its two operands."""

    path: Path
    row: Convolution
    spans: tuple[tuple[int, int], ...]

    @classmethod
    def open(cls, given: files.PathLike) -> Fault:
        """Takes the file, or its folder. Reads the header only."""
        path = Path(given) / TENSORS_FILE if os.path.isdir(given) else Path(given)
        foreign = InputError(f"{path} is not a call that --save-fault saved, or is damaged.")
        try:
            with open(path, "rb") as file:
                size, length = (
                    os.fstat(file.fileno()).st_size,
                    int.from_bytes(file.read(8), "little"),
                )
                header = msgspec.json.decode(file.read(min(length, MOST_HEADER_BYTES)))
            document = files.parse_json(header["__metadata__"]["convscope"], path)
            row = schema.from_document(Convolution, "fault", document, path)
            entries = {n: msgspec.convert(header[n], _Entry) for n in OPERANDS[row.pass_]}
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (msgspec.MsgspecError, UnicodeError, RecursionError, KeyError, TypeError):
            raise foreign from None
        spans = []
        for name, entry in entries.items():
            shape, (start, end) = _shape(row.problem, name), entry.data_offsets
            count = math.prod(shape) * ELEMENT_BYTES[row.problem.dtype]
            expected = _Entry(DTYPES[row.problem.dtype], shape, (max(start, 0), start + count))
            if entry != expected or 8 + length + end > size:
                raise foreign
            spans.append((8 + length + start, count))
        if sum(count for _, count in spans) > MOST_TENSOR_BYTES:
            raise InputError(f"The tensors in {path} are larger than the limit of 2 GiB.")
        return cls(path.absolute(), row, tuple(spans))

    def operands(self) -> list[bytes]:
        read = []
        with open(self.path, "rb") as file:
            for start, count in self.spans:
                file.seek(start)
                read.append(file.read(count))
        return read
