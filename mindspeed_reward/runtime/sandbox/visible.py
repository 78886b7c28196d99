"""The files that an isolated program may read: the system's programs, this Python, and its language's toolchain."""

import os
import site
import sys
from collections.abc import Iterable
from glob import glob
from pathlib import Path

_SYSTEM_PATHS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
# Not all of /usr, as container images often keep the project in /usr/src/app.
_PARTS_OF_USR = ("bin", "sbin", "lib*", "include", "share", "cuda*")


def visible_paths() -> list[str]:
    """The system's programs and this Python. Homes and data sets, which hold keys and answers, are left out."""
    installs = {sys.prefix, sys.base_prefix, sys.exec_prefix, sys.base_exec_prefix, *site.getsitepackages()}
    # A virtual environment may be a project's own folder, so only its parts are shown.
    parts = {os.path.join(prefix, part) for prefix in installs for part in ("bin", "lib", "lib64", "pyvenv.cfg")}
    link = sys.executable
    while os.path.islink(link):
        link = os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link)))
        parts.add(os.path.dirname(link))
    parts |= {os.path.realpath(part) for part in parts} | set(site.getsitepackages())
    usr = [path for root in ("/usr", "/usr/local") for part in _PARTS_OF_USR for path in glob(f"{root}/{part}")]
    return with_paths([], [*sorted(usr), *_SYSTEM_PATHS, *sorted(parts)])


def with_paths(shown: list[str], more: Iterable[str]) -> list[str]:
    """`shown`, and those of `more` that exist and are not inside another."""
    shown = list(shown)
    for path in more:
        if os.path.exists(path) and not any(Path(path).is_relative_to(other) for other in shown):
            shown.append(path)
    return shown
