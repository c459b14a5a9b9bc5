"""The entry point, for `convscope` and `python -m convscope` alike."""

import os
import sys


def _put_users_folders_last() -> None:
    """A script is launched from among its modules, and one may be called `secrets` or `rich`."""
    standard, here = os.path.dirname(os.__file__), os.getcwd()

    def rank(entry: str) -> tuple[bool, bool]:
        is_standard = standard in (entry, entry.removesuffix("/lib-dynload"))
        return not is_standard, os.path.realpath(entry) == here

    sys.path.sort(key=rank)


def main() -> None:
    if sys.argv[1:2] in (["run"], ["explain"]):
        _put_users_folders_last()
    from convscope.cli.main import main as command_line

    command_line()


if __name__ == "__main__":
    main()
