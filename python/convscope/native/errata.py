"""The engines that PyTorch refuses to use, which depend on its version and on cuDNN's."""

from __future__ import annotations

import os
import re
import warnings
from typing import NamedTuple

from convscope.errors import InputError
from convscope.values import files

OPERATIONS = ("ConvFwd", "ConvBwdData", "ConvBwdFilter")
FORWARD, BACKWARD_DATA, BACKWARD_FILTER = range(3)
PLAIN_RULE_KEYS = {"rule_id", "operation", "engine", "cudnn_version_start", "cudnn_version_end"}


class Erratum(NamedTuple):
    operation: int
    engine: int
    rank: int = 0  # 0: any
    architecture: int = 0


def env_flag(name: str) -> bool:
    """As PyTorch reads it."""
    return os.environ.get(name) == "1"


def built_in(torch_version: str, cudnn: int) -> list[Erratum]:
    torch = tuple(map(int, re.findall(r"\d+", torch_version)[:2]))
    errata = []
    if torch >= (2, 10):
        errata.append(Erratum(BACKWARD_DATA, 23, rank=3))
        if 90800 <= cudnn < 91500:
            errata.append(Erratum(FORWARD, 23, rank=3))
    if torch >= (2, 14) and cudnn >= 92300:
        banned = ((FORWARD, 58), (BACKWARD_DATA, 63), (BACKWARD_FILTER, 63))
        errata += [Erratum(operation, engine, architecture=120) for operation, engine in banned]
        if 92301 <= cudnn < 92400:
            errata.append(Erratum(FORWARD, 5))
    return errata


def from_file(path: str, cudnn: int) -> list[Erratum]:
    """Reads CUDNN_ERRATA_JSON_FILE. Rules on knobs or shapes are reported and left out."""
    errata = []
    try:
        for rule in files.read_json(path)["rules"]:
            start, end = rule.get("cudnn_version_start", 0), rule.get("cudnn_version_end", -1)
            if rule["operation"] not in OPERATIONS or cudnn < start or 0 <= end <= cudnn:
                continue
            if set(rule) <= PLAIN_RULE_KEYS:
                errata.append(Erratum(OPERATIONS.index(rule["operation"]), int(rule["engine"])))
            else:
                message = f"lists and tuning ignore the knob or shape rule {rule} in {path}"
                warnings.warn(f"convscope: {message}", stacklevel=2)
    except (InputError, KeyError, TypeError, ValueError, AttributeError) as error:
        warnings.warn(f"convscope: cannot use CUDNN_ERRATA_JSON_FILE: {error}", stacklevel=2)
    return errata


def errata(torch_version: str, cudnn: int) -> list[Erratum]:
    rules = built_in(torch_version, cudnn)
    if path := os.environ.get("CUDNN_ERRATA_JSON_FILE"):  # it replaces the 3-D rules
        return [rule for rule in rules if not rule.rank] + from_file(path, cudnn)
    return rules
