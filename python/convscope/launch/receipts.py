"""Finds out whether a launch got through to the ranks. A wrapper may reset their environment.

A receipt is a file that the launcher makes, and that the rank deletes as convscope attaches to it.
`startup/sitecustomize.py` loads this file, under the same rules as `children.py`.
"""

import os


def sign(receipt: str) -> bool:
    """Whether it was still there."""
    try:
        os.unlink(receipt)
    except OSError:
        return False
    return True


def _is_running(pid: int) -> bool:
    try:
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except OSError:
        return False


class Receipts:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._due: dict[str, tuple[int, int, int]] = {}  # the launcher, its child, and the rank

    def issue(self) -> str:
        """Beside the output, which ranks on other hosts can reach too."""
        for folder in (self._folder, os.environ.get("TMPDIR") or "/tmp"):
            receipt = os.path.join(folder, f".convscope.{os.urandom(8).hex()}.tmp")
            try:
                os.close(os.open(receipt, os.O_CREAT | os.O_EXCL, 0o600))
            except OSError:
                continue
            return receipt
        return ""

    def expect(self, receipt: str, pid: int, rank: int) -> None:
        self._due[receipt] = os.getpid(), pid, rank

    def missed_ranks(self) -> "list[int]":
        """Those of this process that have ended without signing. Asking clears the receipts."""
        due, self._due = self._due, {}
        return sorted(
            {
                rank
                for receipt, (launcher, pid, rank) in due.items()
                if launcher == os.getpid() and sign(receipt) and not _is_running(pid)
            }
        )
