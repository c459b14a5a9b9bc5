"""libconvscope.so for C++ programs: a folder that holds it, its header and a CMake package."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
from pathlib import Path

from convscope.errors import InputError
from convscope.native import build, elf, recipe, relocation
from convscope.native import toolchain as tools

HEADER = "convscope.h"
PACKAGE = "convscopeConfig.cmake"

PACKAGE_TEXT = """\
# Written by `convscope build --library`, for torch @VERSION@.
if(TARGET convscope::convscope)
  return()
endif()

# It stays linked even if the program calls none of it, as CONVSCOPE_PICKS needs.
add_library(convscope::convscope SHARED IMPORTED)
set_target_properties(convscope::convscope PROPERTIES
  IMPORTED_LOCATION "${CMAKE_CURRENT_LIST_DIR}/libconvscope.so"
  IMPORTED_SONAME libconvscope.so
  INTERFACE_INCLUDE_DIRECTORIES "${CMAKE_CURRENT_LIST_DIR}"
  INTERFACE_LINK_OPTIONS "LINKER:--no-as-needed")

# The libtorch that it was built for. Unlike find_package(Torch), this needs no CUDA toolkit.
set(convscope_LIBTORCH [==[@TORCH@]==] CACHE PATH "It holds libtorch's lib and include")
add_library(convscope::torch INTERFACE IMPORTED)
set_target_properties(convscope::torch PROPERTIES
  INTERFACE_COMPILE_FEATURES cxx_std_20
  INTERFACE_COMPILE_DEFINITIONS _GLIBCXX_USE_CXX11_ABI=@ABI@
  INTERFACE_INCLUDE_DIRECTORIES
    "${convscope_LIBTORCH}/include;${convscope_LIBTORCH}/include/torch/csrc/api/include"
  INTERFACE_LINK_OPTIONS "LINKER:--no-as-needed")
foreach(name IN ITEMS torch torch_cpu torch_cuda c10)
  set_property(TARGET convscope::torch APPEND PROPERTY
    INTERFACE_LINK_LIBRARIES "${convscope_LIBTORCH}/lib/lib${name}.so")
endforeach()
"""


def _nvidia_library(name: str, linked: list[Path], folder: Path) -> Path:
    """The one that this libtorch loads. A bundled one may have a hash in its name."""
    beside = [folder / "lib", *(path.parent for path in linked if "libcudart" in path.name)]
    for path in [*linked, *(file for place in beside for file in sorted(place.iterdir()))]:
        if re.match(rf"lib{name}(-[0-9a-f]{{8}})?\.so\.", path.name):
            return path
    raise InputError(
        f"{folder} cannot find lib{name}.so. Add its folder to LD_LIBRARY_PATH, as a program would."
    )


def toolchain_in(folder: Path) -> tools.Toolchain:
    """Of a libtorch folder, from its files alone."""
    folder = folder.resolve()
    macros, with_cuda = folder / "include/caffe2/core/macros.h", folder / "lib/libtorch_cuda.so"
    if not macros.is_file():
        raise InputError(f"{folder} is no libtorch folder, with torch's lib and include in it.")
    settings = dict(re.findall(r'\{"(\w+)", "(.*?)"\}', macros.read_text(errors="replace")))
    cudnn = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", settings.get("CUDNN_VERSION", ""))
    if not cudnn or not with_cuda.is_file():
        raise InputError(f"{folder} was built without CUDA and cuDNN, so it has no algorithms.")
    users = (with_cuda, folder / "lib/libcaffe2_nvrtc.so")  # torch opens NVRTC through that one
    linked = [p for user in users for p in elf.libraries_of(user, os.environ).values() if p]
    libraries = {name: _nvidia_library(name, linked, folder).resolve() for name in tools.NVIDIAS}
    named = folder / "build-version"  # with the build's tag, which a wheel keeps elsewhere
    cmake = (folder / "share/cmake/Torch").glob("TorchConfig.cmake")
    chain = tools.Toolchain(
        torch_folder=folder,
        torch_version=named.read_text().strip() if named.is_file() else settings["TORCH_VERSION"],
        cuda_version=settings["CUDA_VERSION"],
        cxx11_abi=not any(b"_GLIBCXX_USE_CXX11_ABI=0" in path.read_bytes() for path in cmake),
        cudnn_version=ctypes.CDLL(str(libraries["cudnn"])).cudnnGetVersion(),
        built_cudnn_version=10000 * int(cudnn[1]) + 100 * int(cudnn[2]) + int(cudnn[3]),
        libraries=libraries,
    )
    return chain.checked()


def write_library(folder: Path, libtorch: Path | None) -> list[Path]:
    """For this Python's torch, unless `libtorch` is another. Returns the files."""
    chain = toolchain_in(libtorch) if libtorch else tools.toolchain()
    folder.mkdir(parents=True, exist_ok=True)
    with build.scratch_in(folder) as scratch:
        if libtorch:
            build.compile_in(scratch, recipe.LIBRARY, chain)
            (folder / f"{recipe.LIBRARY}.log").unlink()
        else:
            shutil.copy(build.built(recipe.LIBRARY), scratch)
        relocation.set_search_path(scratch / recipe.LIBRARY, relocation.search_path(chain))
        shutil.copyfile(recipe.source_folder() / "library" / HEADER, scratch / HEADER)
        text = PACKAGE_TEXT.replace("@VERSION@", chain.torch_version)
        text = text.replace("@ABI@", str(int(chain.cxx11_abi)))
        text = text.replace("@TORCH@", str(chain.torch_folder))
        (scratch / PACKAGE).write_bytes(os.fsencode(text))
        # By renaming, since a running server may have the earlier library loaded.
        names = (recipe.LIBRARY, HEADER, PACKAGE)
        return [(scratch / name).replace(folder / name) for name in names]
