"""Finding a language's compiler or runtime on this machine, so that a sandbox can show it to a program."""

import os
import shutil
import subprocess
import threading
from dataclasses import dataclass, field, replace
from glob import glob
from pathlib import Path

from mindspeed_reward.runtime.folders import TemporaryFolder
from mindspeed_reward.runtime.sandbox.protocol import ENVIRONMENT, Commands, SandboxError
from mindspeed_reward.scorers.code.languages import GO_ENVIRONMENT, Language

# Only these parts of an installation are shown, as its prefix may be a home folder.
_PARTS = ("bin", "include", "lib", "lib64", "libexec", "*-linux-gnu")
# What most programs import. Any other package is compiled with the response.
_GO_PACKAGES = "bufio bytes container/heap container/list fmt io math math/big math/bits os sort strconv strings"
_SETUP_SECONDS = 600


@dataclass
class Toolchain:
    """The folders and the environment that a language's programs need."""

    folders: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)

    def added_to(self, commands: Commands) -> Commands:
        return replace(commands, folders=self.folders, environment={**commands.environment, **self.environment})


class Toolchains:
    """Finds each toolchain when a row first needs it. Any thread may ask."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._found: dict[str, Toolchain] = {}
        self._go_cache: TemporaryFolder | None = None

    def find(self, language: Language) -> Toolchain:
        """Raises SandboxError if it is not installed."""
        if language.name not in self._found:
            with self._lock:
                if language.name not in self._found:
                    self._found[language.name] = self._locate(language)
        return self._found[language.name]

    def close(self) -> None:
        if self._go_cache:
            self._go_cache.close()

    def _locate(self, language: Language) -> Toolchain:
        paths = [shutil.which(program) for program in language.programs]
        if None in paths:
            missing = language.programs[paths.index(None)]
            raise SandboxError(f"{language.name} needs `{missing}`, which is not on the PATH. {install_hint(language)}")
        found = [Path(path).absolute() for path in filter(None, paths)]
        if language.name == "rust":  # rustup's `rustc` only forwards to the compiler that the user chose.
            found[0] = Path(_output_of("rustc", "--print", "sysroot"), "bin", "rustc")
        prefixes = dict.fromkeys(place.parent.parent for path in found for place in (path, path.resolve()))
        folders = [folder for prefix in prefixes for part in _PARTS for folder in glob(str(prefix / part))]
        search_path = dict.fromkeys([*(str(path.parent) for path in found), *ENVIRONMENT["PATH"].split(":")])
        toolchain = Toolchain(folders, {"PATH": ":".join(search_path)})
        if language.name == "java":  # A JDK's settings, and the places to which distributions move them.
            toolchain.folders += [
                str(found[0].resolve().parents[1] / "conf"),
                *glob("/etc/java*"),
                *glob("/etc/crypto-policies"),
            ]
        if language.name == "go":
            root, cache = _output_of("go", "env", "GOROOT"), self._build_go_library()
            toolchain.folders += [root, os.path.realpath(root), cache]
            toolchain.environment |= {"GOROOT": root, "BUILT_LIBRARY": cache}
        return toolchain

    def _build_go_library(self) -> str:
        self._go_cache = self._go_cache or TemporaryFolder()
        cache = self._go_cache.path
        cache.chmod(0o755)
        _output_of("go", "build", *_GO_PACKAGES.split(), GOCACHE=str(cache), **GO_ENVIRONMENT)
        return str(cache)


def install_hint(language: Language) -> str:
    return f"Install the package {language.package} (its name in Debian and Ubuntu)"


def _output_of(*command: str, **environment: str) -> str:
    try:
        finished = subprocess.run(
            command, capture_output=True, text=True, timeout=_SETUP_SECONDS, env=os.environ | environment, umask=0o022
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"`{command[0]}` cannot be run: {error}") from None
    if finished.returncode:
        raise SandboxError(f"`{' '.join(command[:3])}` failed: {finished.stderr.strip()[-300:]}")
    return finished.stdout.strip()
