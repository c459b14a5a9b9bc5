"""What passes between the worker and its parent: one JSON line each way."""

from __future__ import annotations

import functools
import typing

import msgspec

from convscope.bench.protocol import Bench
from convscope.native.flags import Flags
from convscope.values.environment import Environment
from convscope.values.words import Status

# An idle worker exits after this long, to give its GPU memory back.
IDLE_SECONDS = 30.0


class Hello(msgspec.Struct, frozen=True, tag=True):
    pass


class Greeting(msgspec.Struct, frozen=True):
    environment: Environment
    uuid: str
    policy_doubts: tuple[str, ...]
    exclusive: bool  # the device admits one process at a time


class Release(msgspec.Struct, frozen=True, tag=True):
    """Frees the tensors."""


class Prepare(msgspec.Struct, frozen=True, tag=True):
    """Starts compiling these problems' kernels, in this order, on cores that are to spare."""

    problems: list[tuple[dict[str, str], tuple[str, ...]]]  # text fields, and routes to leave out


class Ask(msgspec.Struct, frozen=True, tag=True):
    """A call of one of Bench's methods."""

    problem: dict[str, str]  # its text fields
    flags: Flags
    method: str
    arguments: dict[str, msgspec.Raw]


class Answer(msgspec.Struct, frozen=True, tag=True):
    result: msgspec.Raw


class Failure(msgspec.Struct, frozen=True, tag=True):
    """The algorithm's doing."""

    status: Status
    detail: str
    short_of_memory: bool


class Breakdown(msgspec.Struct, frozen=True, tag=True):
    """Not the algorithm's doing, so the next would fare no better."""

    message: str


Request = Hello | Release | Prepare | Ask
Reply = Answer | Failure | Breakdown


@functools.cache
def types_of(method: str) -> dict[str, type]:
    """The types of a Bench method's arguments, and under "return" its result's."""
    return typing.get_type_hints(getattr(Bench, method))
