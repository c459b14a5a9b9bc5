"""cuDNN's description of a GPU, with which it can list algorithms where there is none."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path

from convscope.bench import client
from convscope.bench.protocol import Failed
from convscope.bench.remote import RemoteBench
from convscope.errors import Error, InputError
from convscope.results.problem_files import Job
from convscope.values import files
from convscope.values.problem import Problem

GPUS = Path(__file__).resolve().parents[1] / "gpus"
# cuDNN divides by these without looking.
SIZES, LARGEST_SIZE = ("deviceVer", "multiProcessorCount", "warpSize"), 2**20
# What later versions of cuDNN insist on, and a profile saved under an earlier one lacks. In 9.28
# the lists for convolutions are the same for a bus of 128 bits as for one of 6,016.
LATER_KEYS = {"memoryBusWidth": 1024}


@dataclass(frozen=True)
class GpuProperties:
    name: str
    architecture: int  # 90 for sm_90
    text: str  # all of it, as JSON


def read_properties(gpu: files.PathLike) -> GpuProperties:
    """From the name of a GPU that ships with convscope, or from a saved properties file."""
    shipped = {path.stem: path for path in GPUS.glob("*.json")}
    path = shipped.get(str(gpu).strip().lower(), Path(gpu))
    if not os.path.exists(path):
        raise InputError(
            f"{str(gpu)!r} is neither a known GPU ({', '.join(sorted(shipped))}) nor a file. "
            "`convscope doctor --save-gpu FILE` saves the properties of another."
        )
    data = files.read_json(path)
    if not isinstance(data, dict) or not isinstance(data.get("deviceName"), str):
        raise InputError(f"{path} is not a GPU properties file: it needs deviceName and deviceVer.")
    for key in SIZES:
        if type(data.get(key)) is not int or not 0 < data[key] < LARGEST_SIZE:
            raise InputError(f"{path} has no valid {key}.")
    text = json.dumps(LATER_KEYS | data)
    return GpuProperties(data["deviceName"], data["deviceVer"] // 10, text)


def save_properties(path: files.PathLike, device: object) -> None:
    files.check_replaceable(path, files.GPU_KIND)
    with client.borrow(device) as worker:
        try:
            text = RemoteBench(worker, Job(Problem((1, 1, 1), (1, 1, 1)))).gpu_properties()
        except Failed as failure:
            raise Error(f"cuDNN cannot describe this device: {failure.detail}") from None
    files.write_text(path, files.dump_json(json.loads(text), depth=1) + "\n", files.GPU_KIND)
