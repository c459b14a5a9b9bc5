"""Ships the C++ sources inside the package, to be compiled on first use against the user's torch.

For an image, build a binary wheel instead, with torch and the dependencies already there:

    CONVSCOPE_BUILD_AHEAD=1 pip wheel --no-build-isolation --no-deps --wheel-dir dist .
"""

import os
import re
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).parent.resolve()
BUILD_AHEAD = os.environ.get("CONVSCOPE_BUILD_AHEAD") == "1"
WHEEL_OPTIONS = {}

if BUILD_AHEAD:
    sys.path.insert(0, str(ROOT / "python"))
    try:
        from convscope.native import build, toolchain

        torch_version = toolchain.toolchain().torch_version
    except ImportError as error:
        sys.exit(f"Building ahead needs the dependencies and --no-build-isolation: {error}")
    # A wheel's name can have one tag of our own, which must begin with a digit.
    WHEEL_OPTIONS["build_number"] = "0torch" + re.sub(r"\W+", ".", torch_version)


class BuildWithSources(build_py):  # type: ignore[misc]
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            return
        package = Path(self.build_lib) / "convscope"
        for stale in ("csrc", "prebuilt"):
            shutil.rmtree(package / stale, ignore_errors=True)
        shutil.copytree(ROOT / "csrc", package / "csrc")
        if BUILD_AHEAD:
            build.build_into_package(package / "prebuilt", for_wheel=True)


class Wheel(Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return BUILD_AHEAD


setup(
    cmdclass={"build_py": BuildWithSources}, distclass=Wheel, options={"bdist_wheel": WHEEL_OPTIONS}
)
