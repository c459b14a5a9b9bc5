"""Saves a call whose result was wrong: its tensors, a script for a bug report, and errata."""

from __future__ import annotations

import os
import pprint
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from convscope.errors import InputError
from convscope.native import extension
from convscope.rows.check_text import FirstVerdict
from convscope.rows.fault import OPERANDS, TENSORS_FILE, fault_bytes
from convscope.rows.row import Convolution, chosen_by_convscope, may_use_mkldnn
from convscope.rows.workarounds import errata
from convscope.values import files
from convscope.values.environment import Environment
from convscope.values.table import paragraph

REPRODUCER = Path(__file__).with_name("reproducer.py").read_text()
# Over a whole result, no sound algorithm comes near these.
ERROR_LIMITS = {"bfloat16": 0.03, "float16": 0.02, "float32": 0.005, "float64": 1e-9}


def checked_folder(given: files.PathLike) -> Path:
    """It need not exist yet."""
    if not isinstance(given, str | os.PathLike) or not str(given):
        raise InputError(f"save_fault must be the path of a folder, not {given!r}.")
    folder = Path(given).absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        raise InputError(f"Cannot save into {given}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"Cannot save into {given}: no permission for {nearest}.")
    return folder


def _script(row: Convolution, environment: Environment) -> str:
    assert row.check
    problem = row.problem
    pair = problem.alignment if isinstance(problem.alignment, tuple) else (problem.alignment,) * 2
    call = {k: v for k, v in problem.to_dict().items() if k != "alignment"} | {
        "grad_output": list(problem.output),
        "alignments": dict(zip(OPERANDS[row.pass_], pair, strict=True)),
        "device": "cpu" if row.device == "cpu" else "cuda",
        "enabled": row.cudnn_enabled,
        "benchmark": row.benchmark_calls > 0,
        "mkldnn": may_use_mkldnn(row),
        "limit": ERROR_LIMITS[problem.dtype],
    }
    story = f"Seen on {environment}, in {FirstVerdict(row, row.check)}"
    if chosen_by_convscope(row):
        story += " That algorithm was not PyTorch's own choice, so this script may run another."
    comment = "".join(f"# {line}\n" for line in paragraph(story).splitlines())
    literal = pprint.pformat(call, sort_dicts=False)
    return f"{comment}{REPRODUCER}\n\nCALL = {literal}\n\nraise SystemExit(main(CALL))\n"


def save_fault(
    folder: Path, row: Convolution, tensors: Mapping[str, bytes], environment: Environment
) -> Path:
    """Into a new `fault-N`, which appears whole. So ranks and reruns never overwrite each other."""
    contents = {"reproduce.py": _script(row, environment).encode()}
    if tensors:
        contents[TENSORS_FILE] = fault_bytes(row, tensors)
    if rules := errata([row]):
        contents["errata.json"] = rules.encode()
    draft = folder / f".fault.{secrets.token_hex(4)}.tmp"
    draft.mkdir(parents=True)
    try:
        for name, data in contents.items():
            extension.module.write_privately(path=os.fsencode(draft / name), data=data)
        number = 1
        while True:
            try:
                return draft.rename(folder / f"fault-{number}")
            except OSError:
                if not os.path.lexists(folder / f"fault-{number}"):
                    raise
            number += 1
    finally:
        shutil.rmtree(draft, ignore_errors=True)
