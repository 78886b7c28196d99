"""The languages that `code` runs: their names, and the commands that build and run a program in each."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from mindspeed_reward.runtime.sandbox.protocol import Commands

_COMMENT_OR_TEXT = re.compile(r"//.*|/\*[\s\S]*?(?:\*/|\Z)|\"(?:\\.|[^\"\\\n])*\"?|'(?:\\.|[^'\\\n])*'?")
_JAVA_TOKEN = re.compile(r"[{}]|\bpublic\b|\b(?:class|enum|interface|record)\s+(\w+)|\bvoid\s+main\b", re.ASCII)
_JAVA_PACKAGE = re.compile(r"^[ \t]*package\s+([\w.]+)\s*;", re.MULTILINE)
_ES_MODULE = re.compile(r"^(?:import|export)[ {*]", re.MULTILINE)
_HUMAN_LANGUAGE = re.compile(r"(?:en|zh|de|es|fr|ja|ko|pt|ru)(?:[-_]\w+)?|english|chinese", re.IGNORECASE)
# `C`, `Go` and `Rust` are also plain words, so each counts only in a phrase such as "in C" or "a Go program".
_LANGUAGE_IN_PROSE = re.compile(
    r"\b(?:python|c\+\+|cpp\b|javascript|java\b|golang|bash\b|(?<=in )(?:c|go|rust)\b|(?:c|go|rust)(?= program))",
    re.IGNORECASE | re.ASCII,
)
# Contest programs read a local file unless this is defined.
_C_OPTIONS = ("-O2", "-pipe", "-w", "-DONLINE_JUDGE", "-o", "main")
# Go ships its library as source. Links to a cache that we built spare each response from compiling it again.
_GO_BUILD = (
    'cp -Rs "$BUILT_LIBRARY" "$HOME/.go" 2>/dev/null; GOCACHE="$HOME/.go" go build main.go && rm -rf "$HOME/.go"'
)


@dataclass(frozen=True)
class Language:
    """A programming language. All but Python run only against standard input and output."""

    name: str
    # Its other names, in a column or after a code fence.
    aliases: tuple[str, ...]
    # The programs that it needs, and the Debian package that has them.
    programs: tuple[str, ...] = ()
    package: str = ""
    # The commands for a source text and a memory limit in MB.
    commands: Callable[[str, int], Commands] | None = None
    # Found in a whole program, and not in a snippet.
    entry: str = ""
    # A program that prints 1. If it fails, the toolchain is at fault.
    trial: str = ""
    # The CPU time and the threads that its runtime takes for itself.
    start_seconds: float = 0.03
    runtime_threads: int = 0

    def is_called(self, name: str) -> bool:
        """A version may follow the name, as in `python3` and `C++17`."""
        return name.strip().lower().rstrip("0123456789. ") in (self.name, *self.aliases)


def _c(*_: object) -> Commands:
    return Commands("main.c", ["gcc", *_C_OPTIONS, "main.c", "-lm"], ["./main"])


def _cpp(*_: object) -> Commands:
    return Commands("main.cpp", ["g++", "-std=gnu++2a", *_C_OPTIONS, "main.cpp"], ["./main"])


def _java(source: str, memory_mb: int) -> Commands:
    public_class, main_class = _java_classes(_COMMENT_OR_TEXT.sub(" ", source))
    machine = ["-XX:+UseSerialGC", "-XX:-UsePerfData", "-XX:ActiveProcessorCount=1", "-Xlog:disable"]
    compiler = ["javac", *(f"-J{option}" for option in (*machine, "-XX:TieredStopAtLevel=1", "-Xmx1g"))]
    return Commands(
        f"{public_class}.java",
        [*compiler, "-encoding", "UTF-8", "-nowarn", "-proc:none", "-d", ".", f"{public_class}.java"],
        ["java", *machine, "-Xss256m", f"-Xmx{memory_mb}m", "-DONLINE_JUDGE=true", "-cp", ".", main_class],
    )


def _java_classes(source: str) -> tuple[str, str]:
    """The public class, after which the file must be named, and the class that has `main`."""
    public_class = main_class = outer_class = ""
    depth, is_public = 0, False
    for token in _JAVA_TOKEN.finditer(source):
        if token[0] in "{}":
            depth += 1 if token[0] == "{" else -1
            is_public = False
        elif token[0] == "public":
            is_public = True
        elif token[1] and depth == 0:
            outer_class = token[1][:200]
            public_class = outer_class if is_public else public_class
        elif not token[1] and (not main_class or outer_class == public_class):
            main_class = outer_class
    package = _JAVA_PACKAGE.search(source)
    return public_class or "Main", (f"{package[1][:200]}." if package else "") + (main_class or "Main")


def _javascript(source: str, memory_mb: int) -> Commands:
    file = "main.mjs" if _ES_MODULE.search(source) else "main.cjs"
    options = ["--stack-size=200000", f"--max-old-space-size={memory_mb}", "--v8-pool-size=1"]
    return Commands(file, [], ["node", *options, file])


def _go(_: str, memory_mb: int) -> Commands:
    environment = {"GOMAXPROCS": "1", "GOMEMLIMIT": f"{memory_mb * 3 // 4}MiB", **GO_ENVIRONMENT}
    return Commands("main.go", ["sh", "-c", _GO_BUILD], ["./main"], environment)


def _rust(*_: object) -> Commands:
    return Commands("main.rs", ["rustc", "--edition=2021", "-O", "-Awarnings", "main.rs"], ["./main"])


def _bash(*_: object) -> Commands:
    return Commands("main.sh", [], ["bash", "main.sh"])


GO_ENVIRONMENT = {"CGO_ENABLED": "0", "GO111MODULE": "off", "GOENV": "off", "GOFLAGS": "", "GOTOOLCHAIN": "local"}
PYTHON = Language("python", ("py", "pypy"))
LANGUAGES = (
    PYTHON,
    Language("c", (), ("gcc",), "gcc", _c, r"\bmain\s*\(", '#include <stdio.h>\nint main() { puts("1"); }'),
    Language(
        "cpp",
        ("c++", "cc", "cxx"),
        ("g++",),
        "g++",
        _cpp,
        entry=r"\bmain\s*\(",
        trial="#include <iostream>\nint main() { std::cout << 1; }",
    ),
    Language(
        "java",
        (),
        ("javac", "java"),
        "default-jdk-headless",
        _java,
        entry=r"\bvoid\s+main\b",
        trial="public class Main { public static void main(String[] a) { System.out.println(1); } }",
        start_seconds=0.3,
        runtime_threads=20,
    ),
    Language(
        "javascript",
        ("js", "node", "nodejs", "node.js"),
        ("node",),
        "nodejs",
        _javascript,
        entry=r"\bstdin\b|\breadFileSync\b",
        trial="console.log(1)",
        start_seconds=0.1,
        runtime_threads=12,
    ),
    Language(
        "go",
        ("golang",),
        ("go",),
        "golang-go",
        _go,
        entry=r"\bfunc\s+main\b",
        trial='package main\nimport "fmt"\nfunc main() { fmt.Println(1) }',
        runtime_threads=8,
    ),
    Language("rust", ("rs",), ("rustc", "cc"), "rustc", _rust, r"\bfn\s+main\b", 'fn main() { println!("1"); }'),
    Language("bash", ("sh", "shell"), ("bash",), "bash", _bash, r"\A#!|\b(?:read|mapfile|readarray|awk)\b", "echo 1"),
)


def find_language(name: object) -> Language | None:
    """None for a cell that is empty, or that names the prompt's human language. Raises ValueError."""
    if name is None or name != name or name == "" or _HUMAN_LANGUAGE.fullmatch(str(name)):
        return None
    for language in LANGUAGES:
        if language.is_called(str(name)):
            return language
    known = ", ".join(language.name for language in LANGUAGES)
    raise ValueError(
        f"the row's language is {str(name)[:50]!r}, and `code` runs only {known}. "
        "If that column is about something else, set the scorer's `language`"
    )


def is_asked_for(language: Language, prompt: str) -> bool:
    """Whether a prompt names this language, and not Python."""
    names = _LANGUAGE_IN_PROSE.findall(prompt)
    return any(map(language.is_called, names)) and not any(map(PYTHON.is_called, names))
