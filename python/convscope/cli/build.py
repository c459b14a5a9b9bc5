"""`convscope build`."""

from __future__ import annotations

from typing import Annotated

from typer import Option


def build_command(
    in_package: Annotated[
        bool,
        Option(
            "--in-package",
            help="Keep the result inside the installed package, for every user of an image.",
        ),
    ] = False,
) -> None:
    """Compile now, and not at first use. It needs no GPU."""
    from convscope.native import build, extension, recipe

    if in_package:
        build.build_into_package(build.PREBUILT)
    binaries = [build.built(target) for target in recipe.TARGETS]
    extension.load()
    print(*binaries, sep="\n")
