"""How the library, the extension and the program are compiled: the one recipe for every build."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from convscope.native import toolchain as tools
from convscope.native.relocation import ROOMY_ORIGIN
from convscope.native.stamp import Stamp
from convscope.values.routes import RETIRED, ROUTES, Route, Trait

LIBRARY = "libconvscope.so"
EXTENSION = "_C.so"  # Python's bindings to the library, which is built with it and lies beside it
PROGRAM = "convscope-bench"
NO_DRIVER = "no-driver.so"
TARGETS = (EXTENSION, PROGRAM, NO_DRIVER)
DRIVER = "libcuda.so.1"

WITHOUT_TORCH = ("core", "gpu", "cudnn", "check")
CORE = "core.o"  # of those. The extension's serves the program too, which then builds in seconds.

# Each unit's optimisation level and source folders. There are few, since torch's headers take far
# longer than our code. The slowest come first, so that two cores finish together.
UNITS: dict[str, dict[str, tuple[str, tuple[str, ...]]]] = {
    EXTENSION: {
        "dispatch": ("-O2", ("picks", "aten", "record", "force", "dispatch")),
        "algorithms": ("-O1", ("kernels", "rewrites", "algorithms")),
        "bindings": ("-O1", ("bindings",)),
        "core": ("-O1", WITHOUT_TORCH),
        "library": ("-O1", ("library",)),  # last: see csrc/library/startup.cpp
    },
    PROGRAM: {"core": ("-O1", WITHOUT_TORCH), "program": ("-O1", ("program",))},
    NO_DRIVER: {"no_driver": ("-O1", ("no_driver",))},
}
UNITS[LIBRARY] = {unit: made for unit, made in UNITS[EXTENSION].items() if unit != "bindings"}

# The library and the extension must share every function and variable of ours, and show the rest of
# the process nothing else. So the linker hides by name, and no declaration needs a mark. The
# statics in torch's inline functions stay shared, as torch's headers mean them to be.
EXPORTS = """{
  global: *convscope*; PyInit_*; _ZZN3c10*; _ZGVZN3c10*; _ZZN2at*; _ZGVZN2at*;
  local: *;
};
"""
VISIBLE = ("-fvisibility-inlines-hidden", "-fno-semantic-interposition")

# The legacy API, which we call on purpose, is marked deprecated. GCC 13 takes a reference into a
# cache for dangling if the key was a temporary.
WARNINGS = ("-Wall", "-Wextra", "-Wno-deprecated-declarations", "-Wno-dangling-reference")


def source_folder() -> Path:
    """Inside the package when installed from a wheel; at the top of a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "csrc" if (package / "csrc").is_dir() else package.parents[1] / "csrc"


def outputs(target: str) -> tuple[str, ...]:
    """What building it makes. Whoever sees the last one may count on the others."""
    return (LIBRARY, EXTENSION) if target == EXTENSION else (target,)


def _words(words: Iterable[object]) -> str:
    return shlex.join(map(str, words)).replace("$", "$$")


def compile_flags(target: str, chain: tools.Toolchain | None = None) -> list[object]:
    chain, sources = chain or tools.toolchain(), source_folder()
    flags: list[object] = ["-std=c++20", "-fPIC", *WARNINGS]
    flags += [f"-D_GLIBCXX_USE_CXX11_ABI={int(chain.cxx11_abi)}", "-iquote", sources, "-I."]
    flags += [
        f"-DCONVSCOPE_TORCH={chain.torch_release}",
        f"-DCONVSCOPE_TORCH_CUDNN={chain.built_cudnn_version}",
    ]
    system = [sources / "shim", *tools.nvidia_includes(chain)]
    if target == EXTENSION:
        import pybind11

        # Its own mark would make the compiler warn of each class of ours that holds one of its.
        flags.append("-DPYBIND11_NAMESPACE=pybind11")
        system += [Path(pybind11.get_include()), tools.python_include()]
    if target in (LIBRARY, EXTENSION):
        flags += [*VISIBLE, "-DAT_PER_OPERATOR_HEADERS", "-DNDEBUG"]
        system.append(chain.torch_folder / "include")
    else:
        flags.append("-fvisibility=hidden")
    return flags + [word for folder in system for word in ("-isystem", folder)]


def link_flags(target: str, chain: tools.Toolchain | None = None) -> list[object]:
    if target == NO_DRIVER:
        return ["-shared", f"-Wl,-soname,{DRIVER}"]
    chain = chain or tools.toolchain()
    libraries = list(chain.libraries.values())
    # cuDNN loads cuBLAS and NVRTC by name, so all must be linked whether or not we call them.
    flags: list[object] = ["-pthread", "-Wl,--no-as-needed", "-Wl,--disable-new-dtags"]
    flags.append(f"-Wl,-rpath,{ROOMY_ORIGIN}")
    if target == LIBRARY:
        flags += [f"-Wl,-soname,{LIBRARY}", "-Wl,--no-undefined", "-Wl,-Bsymbolic-functions"]
        flags.append("-Wl,-z,nodelete")  # torch's dispatcher keeps calling it
    if target == EXTENSION:
        flags += ["-L.", f"-l:{LIBRARY}"]
    if target in (LIBRARY, EXTENSION):
        flags += ["-shared", "-Wl,--version-script=exports.map"]
        names = ("c10", "c10_cuda", "torch_cpu", "torch_cuda")
        libraries += [chain.torch_folder / "lib" / f"lib{name}.so" for name in names]
    for folder in dict.fromkeys(library.parent for library in libraries):
        flags += [f"-L{folder}", "-Xlinker", "-rpath", "-Xlinker", folder]
    return [*flags, *(f"-l:{library.name}" for library in libraries), "-ldl"]


def registry_source(routes: Iterable[Route]) -> str:
    """For csrc/algorithms/registry.cpp."""
    declared, added = {}, []
    for route in routes:
        space, _, function = re.sub(r"\(\d+\)", "(int)", route.code).partition("::")
        declared[space, function] = f"namespace {space} {{ Route {function}; }}\n"
        cublas = str(Trait.CUBLAS in route.traits).lower()
        added.append(f'  all.add("{route.name}", {route.code}, {cublas});\n')
    added += [f'  all.retired.insert("{name}");\n' for name in RETIRED]
    start = "static Registry& add_routes(Registry& all) {\n"
    return "".join([*declared.values(), start, *added, "  return all;\n}\n"])


def write_build(target: str, folder: Path, chain: tools.Toolchain | None = None) -> None:
    """Writes build.ninja and what it needs into `folder`. `chain` stands in for this Python's."""
    sources = source_folder()
    for kernels in sources.rglob("*kernels.h"):  # NVRTC compiles these from strings
        text = f'R"source({kernels.read_text()})source"\n'
        (folder / f"{kernels.stem}_source.inc").write_text(text)
    (folder / "registry.inc").write_text(registry_source(ROUTES.values()))
    if LIBRARY in outputs(target):
        (folder / "exports.map").write_text(EXPORTS)
        (folder / "stamp.inc").write_text(Stamp.of(chain or tools.toolchain()).source())
    units = UNITS[target]
    compiler, flags = _words(tools.compiler()), _words(compile_flags(target, chain))
    links, left = [], dict(units)
    for output in outputs(target):
        objects = [f"{unit}.o" for unit in UNITS[output] if left.pop(unit, None)]
        links.append(f"{compiler} {_words([*objects, *link_flags(output, chain), '-o', output])}")
    lines = [
        "rule compile",
        f"  command = {compiler} {flags} $level -c $in -o $out",
        "  description = $in",
        "rule link",  # one for all outputs, or ninja would reorder the units
        f"  command = {' && '.join(links)}",
        "  description = $out",
    ]
    for unit, (level, folders) in units.items():
        files = [file for name in folders for file in sorted((sources / name).rglob("*.cpp"))]
        includes = "".join(f'#include "{file.relative_to(sources)}"\n' for file in files)
        (folder / f"{unit}.cpp").write_text(includes)
        if not (folder / f"{unit}.o").exists():
            lines += [f"build {unit}.o: compile {unit}.cpp", f"  level = {level}"]
    lines.append(f"build {' '.join(outputs(target))}: link {' '.join(f'{u}.o' for u in units)}")
    (folder / "build.ninja").write_text("\n".join(lines) + "\n")
