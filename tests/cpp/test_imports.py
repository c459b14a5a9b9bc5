"""The listener's redirection of a library's calls to real cuDNN, for each way of building one."""

import subprocess
from pathlib import Path

from convscope.native import recipe, toolchain

SOURCES = Path(__file__).with_name("imports")
# The flags, and the relocation that they must lead to.
BUILDS = {
    "wheel": ("-Wl,-z,lazy", "JUMP_SLO"),
    "hardened": ("-Wl,-z,relro,-z,now", "JUMP_SLO"),
    "conda-forge": ("-fno-plt -Wl,-z,relro,-z,now", "GLOB_DAT"),
    "unprotected": ("-fno-plt -Wl,-z,norelro", "GLOB_DAT"),
    "static": ("-DOWN_COPY", "JUMP_SLO"),
}


def test_calls_are_redirected_however_the_library_was_built(tmp_path):
    def compiled(source, name, *more):
        flags = [*recipe.compile_flags(recipe.PROGRAM), *recipe.link_flags(recipe.PROGRAM), *more]
        command = [*toolchain.compiler(), SOURCES / source, *flags, "-o", tmp_path / name]
        subprocess.run(command, check=True)
        return tmp_path / name

    listener = compiled("listener.cpp", "listener", "-Werror")
    for name, (flags, relocation) in BUILDS.items():
        library = compiled("caller.cpp", name, "-shared", "-fvisibility=default", *flags.split())
        table = subprocess.check_output(["readelf", "-rW", library], text=True)
        (line,) = [line for line in table.splitlines() if "cudnnGetVersion" in line]
        assert relocation in line, name
        attached, *calls, answer, protection_kept = map(
            int, subprocess.check_output([listener, library]).split()
        )
        expected = (0, [0, 0]) if name == "static" else (1, [2, 2])
        assert (attached, calls, protection_kept) == (*expected, 1), name
        assert name == "static" or answer == toolchain.toolchain().cudnn_version
