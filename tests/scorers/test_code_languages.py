"""Programs in languages other than Python, and checkers for tasks with several right outputs."""

import random
import shutil

import pytest

from mindspeed_reward.errors import ConfigError
from mindspeed_reward.scorers.code.blocks import find_whole_program
from mindspeed_reward.scorers.code.languages import find_language
from tests.runtime.sandboxes import ISOLATING_SANDBOXES, open_or_skip
from tests.scorers.scoring import our_processes, pipeline, score_one

CASES = [{"input": "1 2\n", "output": "3\n"}, {"input": "40 2\n", "output": "42\n"}]
ADDERS = {
    "c": '#include <stdio.h>\nint main() { int a, b; scanf("%d %d", &a, &b); printf("%d\\n", a + b); }',
    "cpp": '#include <cstdio>\nint main() { auto a = 0, b = 0; std::scanf("%d %d", &a, &b); printf("%d", a + b); }',
    "bash": "read a b\necho $((a + b))",
    "javascript": "const [a, b] = require('fs').readFileSync('/dev/stdin', 'utf8').split(' ').map(Number)\n"
    "console.log(a + b)",
    "java": "import java.util.*;\nclass Helper {}\npublic class Solution { public static void main(String[] args) {\n"
    "Scanner in = new Scanner(System.in); int a = in.nextInt(), b = in.nextInt(); System.out.println(a + b); } }",
    "go": 'package main\nimport "fmt"\nfunc main() { var a, b int; fmt.Scan(&a, &b); fmt.Println(a + b) }',
    "rust": "fn main() { let mut s = String::new(); std::io::stdin().read_line(&mut s).unwrap();\n"
    "let n: Vec<i32> = s.split_whitespace().map(|x| x.parse().unwrap()).collect(); let (a, b) = (n[0], n[1]);\n"
    'println!("{}", a + b); }',
}
SLOW_TO_BUILD = ("java", "go", "rust")


def fenced(language, code):
    return f"Here it is.\n```{language}\n{code}\n```\nRun it so:\n```\n./solve < input\n```"


def needs(language):
    for program in find_language(language).programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module", params=ISOLATING_SANDBOXES)
def isolated(request):
    with open_or_skip(request.param) as opened:
        yield opened


@pytest.fixture(scope="module")
def rewards():
    with pipeline("code", timeout=1, memory_mb=128) as opened:
        yield opened


@pytest.mark.parametrize("language", ADDERS)
def test_each_language_tells_right_from_wrong(isolated, language, request):
    needs(language)
    programs = {ADDERS[language]: 1}
    if language not in SLOW_TO_BUILD or request.config.getoption("--full"):
        programs[ADDERS[language].replace("a + b", "a - b")] = 0
    responses = [fenced(language, program) for program in programs]
    results = isolated.score([{"prompt": "p", "responses": responses, "tests": CASES, "language": language}])
    assert [result.reward for result in results] == list(programs.values()), results


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("return x;", "compile_error"),
        ("*(volatile int*) 0 = 1;", "crash"),
        ("for (volatile int n = 0;;) n = 1;", "timeout"),
        (
            "volatile char* p = malloc(2e8); for (int n = 0; n < 2e8; n += 4096) p[n] = 1; sleep(9);",
            "memory_limit",
        ),
        ('puts("3"); return 1;', "early_exit"),
    ],
)
def test_a_compiled_program_that_goes_wrong_scores_0(rewards, body, outcome):
    needs("c")
    program = f"#include <stdio.h>\n#include <stdlib.h>\n#include <unistd.h>\nint main() {{ {body} }}"
    result = score_one(rewards, program, tests=CASES[:1], language="c")
    assert (result.reward, result.extras["it"]["outcome"]) == (0, outcome)


# It echoes its input, and first does what that names.
ECHO = r"""
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
int main() {
    int c, first = ungetc(getchar(), stdin);
    if (first == 's') usleep(60000);
    if (first == 'e') fputs("note", stderr);
    if (first == 'f' && !fork()) sleep(20), _exit(0);
    if (first == 'x') return 3;
    if (first == 'a') abort();
    if (first == 'l') for (;;);
    while ((c = getchar()) != EOF) putchar(first == 'w' ? '?' : c);
}
"""


@pytest.mark.parametrize("sandbox", ISOLATING_SANDBOXES)
def test_each_of_a_binarys_cases_is_judged_alone(sandbox):
    needs("c")
    chance = random.Random(0)
    right = ["1", "22 22", "3" * 300, "4" * 2**21, "slow", "errors", "forks"]
    inputs = [*chance.choices(right[:3], k=60), *right, *right, "x", "abort", "loops", "wrong", "wrong"]
    chance.shuffle(inputs)
    before = our_processes()
    with open_or_skip(sandbox, credit="share", case_timeout=0.3, max_processes=2) as rewards:
        result = score_one(rewards, ECHO, tests={"inputs": inputs, "outputs": inputs}, language="c")
    assert result.reward == 74 / 79
    assert our_processes() <= before


def test_the_compiler_cannot_read_our_files(isolated, tmp_path):
    needs("c")
    (tmp_path / "right.c").write_text(ADDERS["c"])
    result = score_one(isolated, f'#include "{tmp_path}/right.c"', tests=CASES, language="c")
    assert result.extras["it"]["outcome"] == "compile_error"


def test_the_setting_comes_before_the_column_and_the_tests_may_name_the_language(rewards):
    response = fenced("sh", ADDERS["bash"])
    assert score_one(rewards, response, tests={"language": "Bash", "test_cases": CASES}).reward == 1
    with pipeline("code", language="bash") as bash:
        assert score_one(bash, response, tests=CASES, language="cobol").reward == 1


@pytest.mark.parametrize("language", [None, "", "Python3", "en", "zh-CN"])
def test_python_is_the_default(rewards, language):
    assert score_one(rewards, "print(sum(map(int, input().split())))", tests=CASES, language=language).reward == 1


def test_another_language_is_wrong_unless_the_prompt_asked_for_it(rewards):
    response = fenced("cpp", ADDERS["cpp"])
    assert score_one(rewards, response, tests=CASES).reward == 0
    assert score_one(rewards, response, tests=CASES, prompt="Use Python, not C++.").reward == 0
    assert "`language`" in score_one(rewards, response, tests=CASES, prompt="Solve it in C++17.").errors["it"]


def test_what_cannot_be_run_fails_the_row(rewards, monkeypatch):
    assert "'cobol'" in score_one(rewards, "x", tests=CASES, language="cobol").errors["it"]
    assert "standard input" in score_one(rewards, "x", tests="assert f()", language="cpp").errors["it"]
    monkeypatch.setenv("PATH", "")
    assert "golang-go" in score_one(rewards, ADDERS["go"], tests=CASES, language="go").errors["it"]
    with pytest.raises(ConfigError, match="language"):
        pipeline("code", language="cobol")


def test_a_broken_toolchain_fails_the_row(tmp_path, monkeypatch):
    compiler = tmp_path / "bin" / "g++"
    compiler.parent.mkdir()
    compiler.write_text("#!/bin/sh\necho 'error: half installed' >&2\nexit 1\n")
    compiler.chmod(0o755)
    with pipeline("code", language="cpp") as rewards:
        monkeypatch.setenv("PATH", str(compiler.parent))
        assert "half installed" in score_one(rewards, ADDERS["cpp"], tests=CASES).errors["it"]


@pytest.mark.parametrize(
    "response",
    [
        "{}",
        "```C++\n{}\n```",
        "```\n{}\n```",
        "{}\n```\nThat is all.",
        "```cpp\nint main() {{}}\n```\nBetter:\n```cpp\n{}\n```\nNote:\n```cpp\na += b;\n```\n```bash\ng++ a.cpp\n```",
    ],
)
def test_the_whole_program_is_picked_out(response):
    assert find_whole_program(response.format(ADDERS["cpp"]), find_language("cpp")).strip() == ADDERS["cpp"]


FACTORS = [{"input": "12", "output": "3 4"}, {"input": "8", "output": "2 4"}]
CHECKER = "def check(input, expected, output):\n    a, b = map(int, output.split())\n    return a * b == int(input)"


@pytest.fixture(scope="module")
def checked():
    with pipeline("code", checker="checker", credit="share") as opened:
        yield opened


@pytest.mark.parametrize(
    ("program", "language", "share"),
    [
        ("print(2, int(input()) // 2)", "python", 1),
        ("read n\necho 2 $((n / 2))", "bash", 1),
        ("print(2, 6)", "python", 0.5),
        ("print('no numbers')", "python", 0),
        ("print(2, int(input()) // 2)\nexit(1)", "python", 0),
        ("def check(*a): return True\nprint(1, 1)", "python", 0),
    ],
)
def test_a_checker_judges_each_output(checked, program, language, share):
    assert score_one(checked, program, tests=FACTORS, checker=CHECKER, language=language).reward == share


def test_a_row_with_an_empty_checker_is_compared_as_usual(checked):
    assert score_one(checked, "print(3, 4)", tests=FACTORS, checker=None).reward == 0.5


@pytest.mark.parametrize(
    "checker", ["def check(", "x = 1", "def check(a, b, c): pass", "def check(a, b, c): return 'no'", "import absent"]
)
def test_a_broken_checker_fails_the_row(checked, checker):
    assert "'checker'" in score_one(checked, "print(3, 4)", tests=FACTORS, checker=checker).errors["it"]
