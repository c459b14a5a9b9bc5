"""The registry of routes, and the versions that say which picks are out of date."""

import hashlib
import re

import pytest

from convscope import Pick, Problem
from convscope.native.recipe import source_folder
from convscope.picks.file import is_finished
from convscope.picks.provenance import KERNELS_VERSION, kernels_version
from convscope.values.routes import ROUTES, registry

FOLDERS = sorted((source_folder() / "kernels").iterdir())


def test_a_duplicate_is_rejected():
    first, *others = ROUTES.values()
    with pytest.raises(ValueError, match=first.name):
        registry(first, *others, others[0]._replace(name=first.name))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_change_to_a_folders_kernels_raises_their_version(folder):
    """If it fails, raise the version, unless names alone have changed. Then update the file."""
    own = [route.version for route in ROUTES.values() if route.code.startswith(f"{folder.name}::")]
    sources = b"".join(path.read_bytes() for path in sorted(folder.glob("*kernels.h")))
    digest = hashlib.sha256(re.sub(rb"//.*|\s", b"", sources)).hexdigest()[:12]
    expected = f"version {' '.join(map(str, own or [KERNELS_VERSION]))}: {digest}\n"
    kept = folder / "fingerprint.txt"
    assert kept.exists() and kept.read_text() == expected, f"{kept} should say: {expected}"


def test_a_routes_version_outdates_only_its_own_picks(monkeypatch):
    changed, other, *_ = ROUTES.values()
    problem, source = Problem((1, 4, 9), (4, 4, 3)), "tune effort=normal"
    own = [(f"{changed.id}:rows=8", None), (f"{other.id}/{changed.id}", None), ("eng1", changed.id)]
    picks = [
        Pick(problem, name, source=source, kernels=kernels_version(name, second), stand_in=second)
        for name, second in [*own, ("eng1", None), (f"{other.id}/eng1", other.id)]
    ]
    assert all(map(is_finished, picks))
    monkeypatch.setitem(ROUTES, changed.name, changed._replace(version=changed.version + 1))
    assert list(map(is_finished, picks)) == [False, False, False, True, True]
