"""`convscope build`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from convscope.errors import InputError


def build_command(
    in_package: Annotated[
        bool,
        Option(
            "--in-package",
            help="Keep the result inside the installed package, for every user of an image.",
        ),
    ] = False,
    library: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Write libconvscope.so, its header and a CMake package."),
    ] = None,
    libtorch: Annotated[
        Path | None, Option(metavar="FOLDER", help="Build that for this libtorch, not for torch.")
    ] = None,
) -> None:
    """Compile now, and not at first use. It needs no GPU."""
    from convscope.native import build, extension, recipe
    from convscope.native.library import write_library

    if libtorch and not library:
        raise InputError("--libtorch needs --library.")
    if in_package:
        build.build_into_package(build.PREBUILT)
    if library:
        print(*write_library(library, libtorch), sep="\n")
        return
    binaries = [build.built(target) for target in recipe.TARGETS]
    extension.load()
    print(*binaries, sep="\n")
