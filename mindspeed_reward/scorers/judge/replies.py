"""Finding the judge's own verdict in what it wrote. One that may be a quotation of the row is no verdict."""

import html
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mindspeed_reward.scorers.judge.verdicts import Verdicts
from mindspeed_reward.thinking import THINK_CLOSE, THINK_OPEN, THINKING_MARKERS, with_think_tags
from mindspeed_reward.types import Score

_LABEL = r"(?:score|rating|verdict|评分|得分|分数)"
_JSON_KEY = rf"(?:{_LABEL}|criteria_met)"  # the last is HealthBench's
# For each form of a verdict: how a last line ends with it, and how it looks anywhere, with @ for the verdict.
_FORMS = {
    "brackets": (r"\[\[([^\[\]]+)\]\][.。]?$", r"\[\[\s*@"),
    "tag": (rf"<{_LABEL}>([^<>]+)</{_LABEL}>$", rf"<{_LABEL}>\s*@"),
    "box": (r"\\boxed\{([^{}]+)\}[$.。]*$", r"\\boxed\{\s*@"),
    "result": (r"\[RESULT\]\s*\(?([^\[\]()]+?)\)?[.。]?$", r"\[RESULT\]\s*\(?@"),  # Prometheus's
    "label": (rf"{_LABEL}\s*[:：]\s*([^:：]+)$", rf"{_LABEL}\s*[:：]\s*[\"'`]?@"),
    "line": (r"^(.+)$", r"^[ \t\"'`]*@(?:/\d+)?[ \t\"'`.。]*$"),
    "json": (None, rf'"{_JSON_KEY}"\s*:\s*"?@'),
}
_ENDINGS = {form: re.compile(ending, re.IGNORECASE) for form, (ending, _) in _FORMS.items() if ending}
# What may stand before a verdict that is a statement of its own.
_DECORATION = re.compile(
    r"(?:[\s#$\"'`“「-]|\b(?:final|overall|total|my|rating:|score:|verdict:)|最终)*\Z", re.IGNORECASE
)
_QUOTATION_MARKS = {'"': '"', "'": "'", "`": "`", "“": "”", "‘": "’", "「": "」", "«": "»"}
_BOX = re.compile(r"<\|begin_of_box\|>([^<\n]{0,200})<\|end_of_box\|>")
_LABELLED_BOX = re.compile(rf"({_LABEL}\s*[:：]\s*|^){_BOX.pattern}", re.IGNORECASE | re.MULTILINE)
_LONGER_NUMBER = re.compile(r"\d\.?\d")
# In characters.
_NEARBY, _COPIED_BEFORE, _COPIED_AFTER = 200, 8, 2
_MOST_JSON_STARTS = 20


class _Mention(NamedTuple):
    """A place where a reply seems to give a verdict."""

    form: str
    score: Score
    start: int


class ReplyReader:
    """Reads the verdict at the end of a judge's reply."""

    def __init__(self, verdicts: Verdicts, pattern: str | None = None) -> None:
        self._verdicts = verdicts
        self._has_pattern = pattern is not None
        if pattern is not None:
            self._forms = {"pattern": re.compile(pattern)}
        else:
            value = f"({verdicts.pattern}|true|false)"
            self._forms = {
                form: re.compile(anywhere.replace("@", value), re.IGNORECASE | re.MULTILINE)
                for form, (_, anywhere) in _FORMS.items()
            }

    def read(self, text: str, material: str = "") -> Score | None:
        """The verdict, or None if there is none of the judge's own. `material` is what it was shown of the row."""
        text = with_think_tags(text).rstrip()
        material = html.unescape(material)
        if not self._has_pattern:
            text, material = _without_emphasis(text).rstrip(), _without_emphasis(material)
        start = text.rfind(THINK_CLOSE) + len(THINK_CLOSE) if THINK_CLOSE in text else 0
        if text[start:].lstrip().startswith(THINK_OPEN):
            return None
        mentions = sorted(self._mentions(text), key=lambda mention: mention.start)
        own = [mention for mention in mentions if not _is_quoted(text, mention)]
        answered = [mention for mention in own if mention.start >= start]
        if self._has_pattern:
            last = answered[-1] if answered and answered[-1].score.value is not None else None
        else:
            last = self._json_ending(text, start) or self._ending(text, start)
            ends_with_quotation = mentions and mentions[-1] not in own and "\n" not in text[mentions[-1].start :]
            stated = [mention for mention in answered if mention.form != "line" and _is_whole_line(text, mention)]
            if ends_with_quotation and (last is None or _is_quoted(text, last)) and len(stated) == 1:
                last = self._ending(text[: text.find("\n", stated[0].start)], start)
        return last.score if last and not self._may_be_quotation(last, text, start, own, material) else None

    def _may_be_quotation(self, last: _Mention, text: str, start: int, own: list[_Mention], material: str) -> bool:
        lead = _lead(text, start, last.start)
        is_introduced = bool(lead) and not lead.endswith(tuple(".!?。！？"))
        rivals = [mention for mention in own if mention.score.value not in (None, last.score.value)]
        # The judge may have closed its thinking by quoting the row's own tag.
        if not any(closer in material for _, closer in THINKING_MARKERS):
            rivals = [mention for mention in rivals if mention.start >= start]
        if any(shown.score.value == last.score.value for shown in self._mentions(material, last.form)):
            if last.form == "json":  # a block after prose is how a quotation looks too
                return bool(rivals or lead)
            return bool(rivals) or is_introduced or _is_copied(text, last, material) or _is_quoted(text, last)
        if _is_quoted(text, last):
            return bool(rivals) or is_introduced
        ends_a_sentence = last.form != "json" and is_introduced and not _is_whole_line(text, last)
        return ends_a_sentence and any(rival.form != "line" and _is_whole_line(text, rival) for rival in rivals)

    def _mentions(self, text: str, only: str | None = None) -> Iterator[_Mention]:
        for form, pattern in self._forms.items():
            for match in pattern.finditer(text) if only in (None, form) else ():
                # A pattern such as (\d) must not read the start of 10, or of 4.5.
                is_cut = _LONGER_NUMBER.match(text, max(0, match.end(1) - 1))
                score = None if is_cut else self._score(match[1] or "")
                if score or self._has_pattern:  # an earlier match must not stand in for one that is no verdict
                    yield _Mention(form, score or Score(), match.start())

    def _ending(self, text: str, start: int) -> _Mention | None:
        text = text.removesuffix("```").rstrip()
        start = max(start, text.rfind("\n") + 1, len(text) - _NEARBY)
        for form, ending in _ENDINGS.items():
            if match := ending.search(text[start:]):
                score = self._verdicts.score(match[1])
                return _Mention(form, score, start + match.start()) if score else None
        return None

    def _json_ending(self, text: str, start: int) -> _Mention | None:
        """An object that is the whole reply, or that ends it after prose."""
        body = text[start:].removesuffix("```").rstrip()
        if not body.endswith("}"):
            return None
        openings = list(re.finditer(r"(?:```(?:json)?\s*|^)(?=\{)", body.lstrip(), re.IGNORECASE | re.MULTILINE))
        indent = len(body) - len(body.lstrip())
        for opening in openings[:1] + openings[-_MOST_JSON_STARTS:]:
            with suppress(ValueError, RecursionError):
                fields = json.loads(body[indent + opening.end() :])
                given = [value for key, value in fields.items() if re.fullmatch(_JSON_KEY, key, re.IGNORECASE)]
                score = self._score(str(given[0])) if len(given) == 1 else None
                return _Mention("json", score, start + indent + opening.start()) if score else None
        return None

    def _score(self, verdict: str) -> Score | None:
        as_word = {"true": "yes", "false": "no"}.get(verdict.lower(), verdict)
        return self._verdicts.score(verdict) or self._verdicts.score(as_word)


def _without_emphasis(text: str) -> str:
    """The text without Markdown's stars, and with GLM's box around an answer written as the judge's other forms."""
    text = _LABELLED_BOX.sub(r"\1\2", text.replace("*", ""))
    return _BOX.sub(r"[[\1]]", text)


def _lead(text: str, start: int, end: int) -> str:
    """The words just before a verdict."""
    return _DECORATION.sub("", text[max(start, end - _NEARBY) : end], count=1)


def _line_around(text: str, place: int) -> tuple[str, str]:
    return text[max(0, place - _NEARBY) : place].rpartition("\n")[2], text[place : place + _NEARBY].partition("\n")[0]


def _is_whole_line(text: str, mention: _Mention) -> bool:
    before = _line_around(text, mention.start)[0].rpartition(THINK_CLOSE)[2]
    return bool(_DECORATION.fullmatch(before))


def _is_copied(text: str, mention: _Mention, material: str) -> bool:
    """Whether it follows the same words in the row."""
    before = "".join(text[max(0, mention.start - _NEARBY) : mention.start].split())[-_COPIED_BEFORE:]
    after = "".join(text[mention.start : mention.start + _NEARBY].split())[:_COPIED_AFTER]
    return bool(before) and before + after in "".join(material.split())


def _is_quoted(text: str, mention: _Mention) -> bool:
    before, after = _line_around(text, mention.start)
    if before.lstrip().startswith(">"):
        return True
    if mention.form == "json":
        return False
    for opening, closing in _QUOTATION_MARKS.items():
        if opening == "'":  # an apostrophe opens nothing
            is_open = bool(re.search(r"(?<!\w)'[^']*\Z", before))
        else:
            is_open = before.count(opening) % 2 == 1 if opening == closing else opening in before.rpartition(closing)[2]
        if is_open and closing in after:
            return True
    return False
