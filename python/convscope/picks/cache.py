"""The picks that auto() keeps on disk.

Each job writes a picks file of its own, whole, and reads everyone's. So there is no lock to wait
for, a killed job loses nothing that it had saved, and a damaged file costs only what was in it.
"""

from __future__ import annotations

import contextlib
import json
import re
import secrets
from collections.abc import Iterable
from pathlib import Path

from convscope.errors import as_input_error
from convscope.picks.file import Pick, Picks, Section, is_finished, picks_from_document
from convscope.picks.provenance import KERNELS_VERSION
from convscope.values import files

# The source of an entry that only says how long the heuristic's pick takes. It is never applied.
BASELINE_ONLY = "weighed"
FOLDER = "picks"
# The user may keep files of their own in the cache's folders. These names alone are ours.
OWN_FOLDER = re.compile(r"kernels\d+")
OWN_FILE = re.compile(r"cudnn\d+-[0-9a-f]{16}\.(json|damaged)")

Table = dict[tuple[str, int], dict[object, Pick]]  # by GPU and cuDNN, then by key


def _standing(pick: Pick) -> tuple[bool, bool]:
    return is_finished(pick), pick.source != BASELINE_ONLY


def _enter(table: Table, section: Section) -> None:
    known = table.setdefault((section.gpu, section.cudnn), {})
    for pick in section.picks:
        if (key := pick.key()) not in known or _standing(pick) >= _standing(known[key]):
            known[key] = pick


def _sections(table: Table) -> list[Section]:
    return [Section(gpu, cudnn, list(picks.values())) for (gpu, cudnn), picks in table.items()]


class PickCache:
    """For one thread. `root` is convscope's cache. Without `cudnn`, it reads any version's."""

    def __init__(self, root: Path, cudnn: int | None = None) -> None:
        self.folder = root / FOLDER / f"kernels{KERNELS_VERSION}"
        self._cudnn = cudnn
        self._name = f"cudnn{cudnn or 0}-{secrets.token_hex(8)}.json"
        self._known: Table = {}
        self._own: Table = {}
        self._read: dict[str, tuple[int, int]] = {}  # each file's time and size
        self.version = 0  # grows when what is known may have changed
        self.complaints: list[str] = []

    def _changed_files(self) -> list[Path]:
        """The oldest first, so that of two picks for one problem every reader takes the same."""
        found = {}
        with contextlib.suppress(OSError):
            for path in self.folder.glob(f"cudnn{self._cudnn or '*'}-*.json"):
                if not OWN_FILE.fullmatch(path.name):
                    continue
                with contextlib.suppress(OSError):
                    status = path.stat()
                    found[path] = status.st_mtime_ns, status.st_size
        changed = [p for p in found if p.name != self._name and self._read.get(p.name) != found[p]]
        self._read |= {path.name: found[path] for path in changed}
        return sorted(changed, key=lambda path: (found[path], path))

    def refresh(self) -> None:
        """Takes in what other jobs have saved. A damaged file is set aside, and complained of."""
        for path in self._changed_files():
            try:
                # Not files.read_json, which imports codecs on what may be a thread in a user's job.
                picks = picks_from_document(json.loads(path.read_bytes()), path)
            except OSError as error:
                self.complaints.append(f"{path} cannot be read: {error.strerror}.")
            except (ValueError, RecursionError):
                self.complaints.append(f"{path} is damaged, so its picks are to be tuned again.")
                with contextlib.suppress(OSError):
                    path.rename(path.with_suffix(".damaged"))
            else:
                for section in picks.environments:
                    _enter(self._known, section)
                self.version += 1

    def entries(self, gpu: str) -> list[Pick]:
        """With those that only time the baseline."""
        return list(self._known.get((gpu, self._cudnn or 0), {}).values())

    def picks(self) -> Picks:
        sections = _sections(self._known)
        for section in sections:
            section.picks = [pick for pick in section.picks if pick.source != BASELINE_ONLY]
        return Picks([section for section in sections if section.picks])

    def add(self, gpu: str, picks: Iterable[Pick]) -> None:
        """They are known to this process even if it raises InputError, since it cannot save."""
        section = Section(gpu, self._cudnn or 0, list(picks))
        _enter(self._known, section)
        _enter(self._own, section)
        self.version += any(pick.source != BASELINE_ONLY for pick in section.picks)
        with as_input_error(f"Cannot make {self.folder}", OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
        text = files.dump_json(Picks(_sections(self._own)).to_dict(), depth=4)
        files.write_text(self.folder / self._name, text + "\n", "picks")

    def clear(self) -> None:
        """Every version's. A job that is still running writes its own picks again."""
        for folder in self.folder.parent.glob("*"):
            if not OWN_FOLDER.fullmatch(folder.name):
                continue
            for path in folder.glob("*"):
                draft = files.DRAFT.fullmatch(path.name)
                if OWN_FILE.fullmatch(draft["target"] if draft else path.name):
                    with as_input_error(f"Cannot delete {path}", OSError):
                        path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # it holds something else
                folder.rmdir()
