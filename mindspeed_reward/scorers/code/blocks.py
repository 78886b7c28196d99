"""Finding the program in a response."""

import re
import textwrap

from mindspeed_reward.scorers.code.languages import LANGUAGES, PYTHON, Language

_FENCE = re.compile(r"(`{3,20}|~{3,20})[ \t]?([\w+#-]{0,20})[^`]{0,100}")
_FIRST_FENCE = re.compile(r"```+[ \t]?(\w*)")
_TRAILING_FENCE = re.compile(r"(?<!`)(```)([A-Za-z][\w+]*)$")
_DEFINITION = re.compile(r"^(?:async def|def|class) (\w+)", re.MULTILINE)
_ASSIGNMENT = re.compile(r"^(\w+) ?=(?!=)", re.MULTILINE)
_IMPORT = re.compile(r"^(?:import|from [\w.]+ import) .*", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput ?\(|= ?input\b|\bstdin\b(?! ?=)|\bopen\((?:0|\)|'')|\bread\(0|\bfileinput\b")
_FEEDS_INPUT = re.compile(r"\bstdin ?= ?(?:io\.)?StringIO|^>>> ", re.MULTILINE)
_COMMENT_OR_TEXT = re.compile(
    r"#.*|\"\"\"[\s\S]*?(?:\"\"\"|\Z)|'''[\s\S]*?(?:'''|\Z)|\"(?:\\.|[^\"\\\n])*\"?|'(?:\\.|[^'\\\n])*'?"
)
_STARTS_AS_CODE = re.compile(
    r"\s*(?:(?:async )?def \w+\(|class \w+[(:]|import \w|from [\w.]+ import |@\w"
    r"|[\w, ]{1,80}=|[\w.]+\(|for \w.*:|while .*:)"
)
_LEADING_COMMENTS = re.compile(r"(?:[ \t]*(?:#.*)?\n)*")


def find_starter(prompt: str) -> str:
    """The code that a response is to go on with: a block that the prompt leaves open, or a prompt that is code."""
    if prompt.count("```") % 2:
        language, _, code = prompt.rpartition("```")[2].partition("\n")
        return code if not language.strip() or PYTHON.is_called(language) else ""
    is_code = "```" not in prompt and _looks_like_code(prompt)
    return prompt if is_code and (_DEFINITION.search(prompt) or _IMPORT.search(prompt)) else ""


def find_program(response: str, tests: str | None, starter: str = "") -> str:
    """The last Python block that could be the solution, or the whole text if there are no blocks.

    Models often follow a solution with a block that shows its use. So we prefer a block that defines something which
    `tests` name or, with None for a program that is given input, one that reads it.
    """
    conclusion = _inside_answer_tags(response)
    fence = _FIRST_FENCE.search(conclusion)
    head = conclusion[: fence.start()] if fence else conclusion
    goes_on = bool(_DEFINITION.search(starter)) and head.lstrip("\r\n")[:1] in (" ", "\t") and bool(head.strip())
    if goes_on and not (fence and fence[1]):  # The body of the prompt's function.
        conclusion = f"```python\n{starter}{conclusion}"
    elif fence and not fence[1] and _looks_like_code(head):  # The prompt, or the chat template, opened the block.
        conclusion = f"```python\n{conclusion}"
    blocks = _blocks(conclusion)
    if not blocks:
        return textwrap.dedent(conclusion).strip()
    candidates = _blocks_in(PYTHON, blocks)
    return _assemble(candidates, tests) if len(candidates) > 1 else "".join(candidates)


def find_whole_program(response: str, language: Language) -> str:
    """For a language other than Python: its last block with an entry point, or all of a text with no blocks."""
    conclusion = _inside_answer_tags(response)
    blocks = _blocks(conclusion)
    if len(blocks) == 1 and conclusion.count("```") == 1 and not blocks[0][0]:
        head = conclusion.partition("```")[0]
        if re.search(language.entry, head):  # The prompt, or the chat template, opened the block.
            return head
    candidates = [code for code in (_blocks_in(language, blocks) if blocks else [conclusion]) if code.strip()]
    whole = [code for code in candidates if re.search(language.entry, code)]
    return (whole or candidates or [""])[-1]


def other_language(response: str, language: Language) -> Language | None:
    """If no block names `language`, the first language that a block does name."""
    named = [known for name, _ in _blocks(response) for known in LANGUAGES if known.is_called(name)]
    return named[0] if named and language not in named else None


def _inside_answer_tags(response: str) -> str:
    """What the last `<answer>` holds, or else all of the response. A tag inside a program is part of the program."""
    pieces = response.rsplit("<answer>", 16)
    for count in reversed(range(1, len(pieces))):
        before = "<answer>".join(pieces[:count])
        is_in_code = before.count("```") % 2 or (_looks_like_code(before) and not before.endswith("\n"))
        tagged, closed, _ = "<answer>".join(pieces[count:]).rpartition("</answer>")
        is_quoted = before.endswith(("'", '"', "`")) and not before.endswith("```")
        if closed and not (is_in_code or is_quoted):
            return tagged
    return response


def _blocks_in(language: Language, blocks: list[tuple[str, str]]) -> list[str]:
    """The blocks that name the language, or else those that name none."""
    return [code for name, code in blocks if language.is_called(name)] or [code for name, code in blocks if not name]


def _looks_like_code(text: str) -> bool:
    comments = _LEADING_COMMENTS.match(text)
    return bool(_STARTS_AS_CODE.match(text[comments.end() if comments else 0 :][:300]))


def _assemble(blocks: list[str], tests: str | None) -> str:
    """The block that is the solution, after any earlier ones that define what it uses."""
    bare = [_COMMENT_OR_TEXT.sub(lambda found: "" if found[0][0] == "#" else "''", block) for block in blocks]
    definitions = [set(_DEFINITION.findall(block)) for block in bare]
    wanted = set(re.findall(r"\w+", tests or "")) - set(_DEFINITION.findall(tests or ""))

    def rank(number: int) -> tuple[bool, bool, int]:
        block = bare[number]
        fits = definitions[number] & wanted if tests else _READS_INPUT.search(block) and not _FEEDS_INPUT.search(block)
        return bool(fits), bool(block.strip(" \n'")), number

    last = max(range(len(blocks)), key=rank)
    chosen, known = [last], _bound(bare[last])
    wanted |= set(re.findall(r"\w+", bare[last]))
    for number in reversed(range(last)):
        # An earlier version of the solution defines the same names, and is left out.
        is_draft = definitions[number] & known or (not tests and _READS_INPUT.search(bare[number]))
        if not is_draft and (_bound(bare[number]) & wanted) - known:
            chosen.append(number)
            known |= _bound(bare[number])
            wanted |= set(re.findall(r"\w+", bare[number]))
    return "\n".join(blocks[number] for number in reversed(chosen))


def _bound(block: str) -> set[str]:
    """What a block defines or imports, and its constants."""
    imported = re.findall(r"\w+", " ".join(_IMPORT.findall(block)))
    constants = [name for name in _ASSIGNMENT.findall(block) if name.isupper() and len(name) > 1]
    return {*_DEFINITION.findall(block), *constants, *imported} - {"import", "from", "as"}


def _blocks(text: str) -> list[tuple[str, str]]:
    """Each fenced block's language and content. The last may be unclosed."""
    blocks: list[tuple[str, list[str]]] = []
    fence, indent = "", 0
    for line in text.replace("\r\n", "\n").split("\n"):
        stripped = line.strip()
        depth = len(line) - len(line.lstrip())
        if not fence:
            # "Here it is: ```python" opens a block too.
            opening = _FENCE.fullmatch(stripped) or _TRAILING_FENCE.search(stripped[-20:])
            if opening:
                fence, indent = opening[1], depth
                blocks.append((opening[2].lower(), []))
        elif stripped.startswith(fence) and not stripped.strip(fence[0]) and depth < indent + 4:
            fence = ""  # One indented further is inside a docstring.
        elif stripped.endswith(fence) and stripped.count(fence[0]) == len(fence) and stripped != fence:
            blocks[-1][1].append(line.rstrip()[: -len(fence)])
            fence = ""
        else:
            blocks[-1][1].append(line)
    return [(language, textwrap.dedent("\n".join(lines))) for language, lines in blocks]
