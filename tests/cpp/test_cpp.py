"""Builds the C++ tests beside this file against libconvscope.so, and runs them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from convscope.native import build, no_driver, recipe, toolchain

HERE = Path(__file__).parent


def test_cpp(device, tmp_path):
    recipe.write_build(recipe.EXTENSION, tmp_path)  # for the kernels' source
    shutil.copy(build.built(recipe.LIBRARY), tmp_path)
    sources = sorted(HERE.glob("*.cpp"))
    (tmp_path / "all.cpp").write_text("".join(f'#include "{source}"\n' for source in sources))
    flags = [*recipe.compile_flags(recipe.LIBRARY), "-Werror", *recipe.link_flags(recipe.PROGRAM)]
    flags += [f"./{recipe.LIBRARY}"]
    command = [*toolchain.compiler(), "all.cpp", *map(str, flags), "-o", "tests"]
    subprocess.run(command, cwd=tmp_path, check=True)

    arguments = [tmp_path / "tests", device, HERE.parent / "samples", tmp_path]
    no_driver.load_cudnn_engines()
    stubs = " ".join(map(str, toolchain.loaded_libraries(recipe.NO_DRIVER)))
    environment = {**os.environ, "LD_PRELOAD": stubs}
    done = subprocess.run(arguments, capture_output=True, text=True, env=environment)
    written = re.findall(r"^TEST\((\w+)", "".join(map(Path.read_text, HERE.glob("*.cpp"))), re.M)
    assert done.stdout.splitlines() == [f"ran {name}" for name in sorted(written)], done.stderr
    assert done.returncode == 0
