"""Reading a large trace. Needs no GPU or torch: python benchmarks/traces.py [GIB]

The trace is the ResNet-18 sample, repeated to the size asked for, and gzipped. Time and memory
are those of the whole `convscope report` process.
"""

from __future__ import annotations

import gzip
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAMPLE = Path(__file__).parents[1] / "tests/samples/traces/resnet18-training.json.gz"
# What must differ between repeats, and by how much.
SHIFTS = {"ts": 200_000, "correlation": 100_000, "External id": 100_000}
SHIFTED = re.compile(rf'"({"|".join(SHIFTS)})": (\d+)')


def write_trace(path: Path, size: float) -> int:
    """Returns the size before packing."""
    data = json.loads(gzip.decompress(SAMPLE.read_bytes()))
    events = json.dumps(data.pop("traceEvents"))[1:-1]
    written = repeat = 0

    def shifted(match: re.Match[str]) -> str:
        return f'"{match[1]}": {int(match[2]) + repeat * SHIFTS[match[1]]}'

    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write(json.dumps(data)[:-1] + ', "traceEvents": [')
        while written < size:
            written += file.write(("," if repeat else "") + SHIFTED.sub(shifted, events))
            repeat += 1
        file.write("]}")
    return written


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json.gz")
        size = write_trace(path, float(sys.argv[1] if sys.argv[1:] else 1) * 2**30)
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "convscope", "report", path, "--top=1"], check=True)
        seconds = time.perf_counter() - start
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(
        f"{size / 2**30:.2f} GiB in {seconds:.1f} s ({used.ru_utime + used.ru_stime:.1f} s of "
        f"CPU), with a peak of {used.ru_maxrss / 2**10:.0f} MiB"
    )


if __name__ == "__main__":
    main()
