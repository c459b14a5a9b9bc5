"""`convscope build`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from convscope.cli.options import Device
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
    picks: Annotated[Path | None, Option(help="The picks file for --kernels.")] = None,
    kernels: Annotated[
        Path | None,
        Option(metavar="FILE", help="Compile all that --picks runs into this file, on its GPU."),
    ] = None,
    device: Device = None,
) -> None:
    """Compile now, and not at first use. Only --kernels needs a GPU."""
    from convscope.native import build, extension, recipe
    from convscope.native.library import write_library

    if libtorch and not library:
        raise InputError("--libtorch needs --library.")
    if bool(picks) != bool(kernels) or (device is not None and not kernels):
        raise InputError("--picks and --kernels need each other, and --device needs them.")
    if picks and kernels:
        if library or in_package:
            raise InputError("--kernels needs a command of its own.")
        from convscope.tasks.build_kernels import build_kernels
        from convscope.values.units import plural

        ready = build_kernels(picks, kernels, device)
        print(f"Wrote {kernels}, for {plural(ready, 'problem')}.")
        return
    if in_package:
        build.build_into_package(build.PREBUILT)
    if library:
        print(*write_library(library, libtorch), sep="\n")
        return
    binaries = [build.built(target) for target in recipe.TARGETS]
    extension.load()
    print(*binaries, sep="\n")
