"""IFEval's 25 kinds of instruction. Each is a function of the text and of the instruction's `kwargs`.

The annotations say what `kwargs` must hold. Its words are looked for as text, and never as a regular expression.
"""

import re
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, StringConstraints

from mindspeed_reward.rows.strict_json import load_json
from mindspeed_reward.scorers.instructions.language import count_sentences, is_written_in, known_languages


def _known_language(code: str) -> str:
    language = code.lower().partition("-")[0]
    if language not in known_languages():
        raise ValueError(f"{code!r} is not the ISO 639-1 code of a language that can be recognised")
    return language


Relation = Literal["less than", "at least"]
Count = NonNegativeInt
Phrase = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Phrases = Annotated[list[Phrase], Field(min_length=1)]
Character = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1)]
Language = Annotated[str, AfterValidator(_known_language)]

_FIXED_ANSWERS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")


def _holds(count: int, relation: Relation, limit: int) -> bool:
    return count < limit if relation == "less than" else count >= limit


def _parts(text: str, divider: str) -> list[str] | None:
    """None if two dividers have nothing between them."""
    parts = [part.strip() for part in text.split(divider)]
    return [part for part in parts if part] if all(parts[1:-1]) else None


def _has_keywords(text: str, keywords: Phrases) -> bool:
    return all(keyword.lower() in text.lower() for keyword in keywords)


def _keyword_count(text: str, keyword: Phrase, frequency: Count, relation: Relation) -> bool:
    return _holds(text.lower().count(keyword.lower()), relation, frequency)


def _avoids_words(text: str, forbidden_words: Phrases) -> bool:
    return not any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) for word in forbidden_words)


def _letter_count(text: str, letter: Character, let_frequency: Count, let_relation: Relation) -> bool:
    return _holds(text.lower().count(letter.lower()), let_relation, let_frequency)


def _in_language(text: str, language: Language) -> bool:
    return is_written_in(text, language)


def _sentence_count(text: str, num_sentences: Count, relation: Relation) -> bool:
    return _holds(count_sentences(text), relation, num_sentences)


def _paragraph_count(text: str, num_paragraphs: PositiveInt) -> bool:
    return len(_parts(text, "***") or ()) == num_paragraphs


def _word_count(text: str, num_words: Count, relation: Relation) -> bool:
    return _holds(len(re.findall(r"\w+", text)), relation, num_words)


def _paragraph_opens(text: str, num_paragraphs: PositiveInt, nth_paragraph: PositiveInt, first_word: Phrase) -> bool:
    paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
    if len(paragraphs) != num_paragraphs or nth_paragraph > num_paragraphs:
        return False
    word = paragraphs[nth_paragraph - 1].split()[0].lstrip("'\"")
    return re.split(r"[.,?!'\"]", word)[0].lower() == first_word.lower()


def _placeholders(text: str, num_placeholders: Count) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*\]", text)) >= num_placeholders


def _postscript(text: str, postscript_marker: Phrase) -> bool:
    pattern = r"\.\s?".join(map(re.escape, postscript_marker.split(".")))
    return re.search(pattern, text, re.IGNORECASE) is not None


def _bullets(text: str, num_bullets: Count) -> bool:
    return sum(bool(re.match(r"-|\*(?!\*)", line.lstrip())) for line in text.split("\n")) == num_bullets


def _fixed_answer(text: str) -> bool:
    return sum(answer in text for answer in _FIXED_ANSWERS) == 1


def _highlights(text: str, num_highlights: Count) -> bool:
    marked = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return sum(bool(words.strip()) for words in marked) >= num_highlights


def _sections(text: str, section_spliter: Phrase, num_sections: Count) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d", text)) >= num_sections


def _is_json(text: str) -> bool:
    try:
        load_json(re.sub(r"(?i)\A```(?:json)?", "", text).removesuffix("```"))
    except ValueError:
        return False
    return True


def _has_title(text: str) -> bool:
    return any(line.partition("<<")[2].rpartition(">>")[0].strip("<> \t") for line in text.split("\n"))


def _two_responses(text: str) -> bool:
    parts = _parts(text, "******") or []
    return len(parts) == len(set(parts)) == 2


def _repeats_prompt(text: str, prompt_to_repeat: Phrase) -> bool:
    return text.lower().startswith(prompt_to_repeat.lower())


def _ends_with(text: str, end_phrase: Phrase) -> bool:
    return text.strip('"').lower().endswith(end_phrase.strip('"').lower())


def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] == '"'


def _capital_words(text: str, capital_frequency: Count, capital_relation: Relation) -> bool:
    words = re.findall(r"\w+(?:[-./]\w+)*", text)
    return _holds(sum(map(str.isupper, words)), capital_relation, capital_frequency)


def _in_capitals(text: str) -> bool:
    return text.isupper() and is_written_in(text, "en")


def _in_lower_case(text: str) -> bool:
    return text.islower() and is_written_in(text, "en")


def _no_comma(text: str) -> bool:
    return "," not in text and "，" not in text


KINDS: dict[str, Callable[..., bool]] = {
    "change_case:capital_word_frequency": _capital_words,
    "change_case:english_capital": _in_capitals,
    "change_case:english_lowercase": _in_lower_case,
    "combination:repeat_prompt": _repeats_prompt,
    "combination:two_responses": _two_responses,
    "detectable_content:number_placeholders": _placeholders,
    "detectable_content:postscript": _postscript,
    "detectable_format:constrained_response": _fixed_answer,
    "detectable_format:json_format": _is_json,
    "detectable_format:multiple_sections": _sections,
    "detectable_format:number_bullet_lists": _bullets,
    "detectable_format:number_highlighted_sections": _highlights,
    "detectable_format:title": _has_title,
    "keywords:existence": _has_keywords,
    "keywords:forbidden_words": _avoids_words,
    "keywords:frequency": _keyword_count,
    "keywords:letter_frequency": _letter_count,
    "language:response_language": _in_language,
    "length_constraints:nth_paragraph_first_word": _paragraph_opens,
    "length_constraints:number_paragraphs": _paragraph_count,
    "length_constraints:number_sentences": _sentence_count,
    "length_constraints:number_words": _word_count,
    "punctuation:no_comma": _no_comma,
    "startend:end_checker": _ends_with,
    "startend:quotation": _is_quoted,
}
