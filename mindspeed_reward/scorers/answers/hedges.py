"""The words with which a response offers several answers, denies one, or takes one back."""

import re

DOUBT = (
    r"(?:\b(?:maybe|perhaps|possibly|probably|alternatively|(?:could|might|may|can) (?:also |well )?be)\b"
    r"|可能|也许|或许)"
)
OR = r"(?:\bor\b|或者?|还是)"
ALTERNATIVE = re.compile(f"{OR}|{DOUBT}", re.IGNORECASE)
NOT = (
    r"(?:\b(?:not|never|neither|nor|cannot|except|anything but|other than|rather than|instead of|false that)\b|n['’]t\b"
    r"|不是|并非|不等于|不为|不选)"
)
# Just before an answer: "it is not 7", "cannot be equal to 7".
DENIES_NEXT = re.compile(
    rf"{NOT}(?:\s+(?:be|equal|equals|to|just|simply|exactly|really|the|an?|think|it|it's|is|answer|option|final))*[\s$*(\\]*\Z",
    re.IGNORECASE,
)
# Just after one: "7 is wrong".
DENIES_LAST = re.compile(
    r"[\s$*)\\]*(?:(?:is|was|would be) (?:wrong|incorrect)\b|(?:is ?n[o'’]t|cannot be) (?:it|right|correct|the answer)"
    r"\b|是错|不对|不正确)",
    re.IGNORECASE,
)

CORRECTION = re.compile(
    r"\b(?:wrong|mistake|slip|error|wait|actually|really|rather|instead|recheck\w*|correct(?:ing|ion|ed))\b|错|更正|不对",
    re.IGNORECASE,
)
_JOINED = re.compile(r"(?:[\s$,;.，、/*&]|\\[()\[\],; ]|\\q?quad|\\text\{|\}|and|also|和|[A-Za-z](?:_\{?\w\}?)? ?=)*")
_ANOTHER_SUBJECT = re.compile(r"\b(?:so|thus|therefore|hence|then|final(?:ly)?)\b|所以|因此", re.IGNORECASE)
_NEXT_PART = re.compile(r"[^.。]*(?:\band\b|[,;，；])[^.。]*")
_NEAR = 60


def side_by_side(between: str, has_parts: bool = False) -> bool:
    """Whether the text between two answers offers them both, so that the later one does not replace the earlier."""
    if len(between) > _NEAR or CORRECTION.search(between) or _ANOTHER_SUBJECT.search(between):
        return False
    return bool(
        _JOINED.fullmatch(between) or (has_parts and _NEXT_PART.fullmatch(between)) or ALTERNATIVE.search(between)
    )
