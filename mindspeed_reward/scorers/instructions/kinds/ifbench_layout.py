"""IFBench's kinds about punctuation and layout."""

import re
from itertools import pairwise, takewhile

import regex

from mindspeed_reward.scorers.instructions.kinds.table import Phrase, kind
from mindspeed_reward.scorers.instructions.splitting import lines_of, sentences_of, words_of

_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_STRAIGHT_QUOTES = str.maketrans("“”‘’", "\"\"''")
_EMOJI = r"[\p{Extended_Pictographic}\p{Regional_Indicator}\u20e3]"
# A skin tone, a variation selector or punctuation may follow it.
_EMOJI_AT_END = regex.compile(rf"(?r){_EMOJI}[\p{{Emoji_Modifier}}\ufe0f\p{{P}}\s]{{0,16}}\Z")
_EMOJI_AT_START = regex.compile(_EMOJI)
_MINOR_WORDS = frozenset(["a", "an", "the", "and", "but", "or", "nor", "as", "at", "by", "for", "in", "of", "on", "to"])


@kind("count:punctuation")
def _uses_every_mark(text: str) -> bool:
    """The interrobang's two marks do not also count as a question mark and an exclamation mark."""
    others, interrobangs = re.subn(r"\?!|!\?|‽", "", text, count=1)
    return bool(interrobangs) and set(".,!?;:") <= set(others)


@kind("format:parentheses")
def _nests_brackets(text: str) -> bool:
    awaited: list[str] = []
    for character in text:
        if character in _CLOSING_BRACKETS:
            awaited.append(_CLOSING_BRACKETS[character])
        elif awaited[-1:] == [character]:
            if len(awaited) >= 5:
                return True
            awaited.pop()
        elif character in _CLOSING_BRACKETS.values():
            awaited.clear()
    return False


@kind("format:quotes")
def _nests_quotes(text: str) -> bool:
    """Three levels, in double and single quotes by turns, are opened and closed again."""
    opened: list[str] = []
    deepest = 0
    for mark in re.findall("[\"']", text.translate(_STRAIGHT_QUOTES)):
        if opened[-1:] == [mark]:
            opened.pop()
        else:
            opened.append(mark)
        deepest = max(deepest, len(opened))
        if deepest - len(opened) >= 3:
            return True
    return False


@kind("format:quote_unquote")
def _explains_each_quote(text: str) -> bool:
    after_quotes = text.translate(_STRAIGHT_QUOTES).split('"')[2::2]
    return all(any(map(str.isalpha, explanation)) for explanation in after_quotes)


@kind("format:options")
def _is_an_option(text: str, options: Phrase) -> bool:
    """A lettered option, such as "a)", must be written exactly. Others may differ in case and punctuation."""
    divider = next((divider for divider in ("/", " or ") if divider in options), ",")
    offered = [option.strip() for option in options.split(divider)]
    if words_of(options)[:3] == ["a", "b", "c"]:
        return text in offered
    return any(words_of(text) == words_of(option) != [] for option in offered)


@kind("format:newline")
def _has_a_word_a_line(text: str) -> bool:
    return all(len(words_of(line)) <= 1 for line in lines_of(text))


@kind("format:emoji")
def _ends_sentences_with_emoji(text: str) -> bool:
    """An emoji after a full stop is found at the start of the next sentence."""
    return all(
        _EMOJI_AT_END.search(sentence) or _EMOJI_AT_START.match(following)
        for sentence, following in pairwise([*sentences_of(text), ""])
    )


@kind("format:line_indent")
def _indents_like_stairs(text: str) -> bool:
    indents = [len(line) - len(line.lstrip()) for line in lines_of(text)]
    return len(indents) > 1 and all(first < second for first, second in pairwise(indents))


@kind("format:list")
def _lists_with_marker(text: str, sep: Phrase) -> bool:
    return text.count(sep) >= 2


@kind("format:thesis")
def _has_thesis_in_italics(text: str) -> bool:
    _, *from_thesis = re.split("<i>|<em>", text, maxsplit=1)
    parts = re.split("</i>|</em>", "".join(from_thesis), maxsplit=1)
    return len(parts) == 2 and all(map(str.strip, parts))


@kind("format:sub-bullets")
def _has_sub_bullets(text: str) -> bool:
    markers = "".join(re.findall(r"^[ \t]*([*-])[ \t]", text, re.MULTILINE))
    return "*" in markers and all(markers.split("*")[1:])


@kind("format:no_bullets_bullets")
def _has_sentences_then_bullets(text: str) -> bool:
    lines = [line.strip() for line in lines_of(text)]
    prose = list(takewhile(lambda line: not line.startswith("*"), lines))
    bullets = lines[len(prose) :]
    statements = sum(sentence.endswith(".") for sentence in sentences_of(" ".join(prose)))
    return statements >= 2 and len(bullets) >= 2 and all(line.startswith("*") for line in bullets)


@kind("format:title_case")
def _is_in_title_case(text: str) -> bool:
    words = re.findall(r"\w[\w'’-]*", text)
    return not any(word[0].islower() and not (place and word in _MINOR_WORDS) for place, word in enumerate(words))


@kind("format:output_template")
def _follows_template(text: str) -> bool:
    answer, conclusion, outlook = map(text.find, ("My Answer:", "My Conclusion:", "Future Outlook:"))
    return 0 <= answer < conclusion < outlook


@kind("format:no_whitespace")
def _has_no_space(text: str) -> bool:
    return len(text.split()) == 1
