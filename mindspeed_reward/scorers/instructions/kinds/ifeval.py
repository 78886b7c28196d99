"""IFEval's 25 kinds of instruction."""

import re

from pydantic import PositiveInt

from mindspeed_reward.rows.strict_json import load_json
from mindspeed_reward.scorers.instructions.kinds.table import (
    Character,
    Count,
    Language,
    Phrase,
    Phrases,
    Relation,
    holds,
    kind,
)
from mindspeed_reward.scorers.instructions.language import is_written_in
from mindspeed_reward.scorers.instructions.splitting import (
    count_words,
    has_word,
    occurrences,
    parts_between,
    sentences_of,
)

_FIXED_ANSWERS = ("My answer is yes.", "My answer is no.", "My answer is maybe.")


@kind("keywords:existence")
def _has_keywords(text: str, keywords: Phrases) -> bool:
    return all(keyword.lower() in text.lower() for keyword in keywords)


@kind("keywords:frequency")
def _keyword_count(text: str, keyword: Phrase, frequency: Count, relation: Relation) -> bool:
    return holds(occurrences(text, keyword), relation, frequency)


@kind("keywords:forbidden_words")
def _avoids_words(text: str, forbidden_words: Phrases) -> bool:
    return not any(has_word(text, word) for word in forbidden_words)


@kind("keywords:letter_frequency", "letters:letter_counting2")
def _letter_count(text: str, letter: Character, let_frequency: Count, let_relation: Relation) -> bool:
    return holds(occurrences(text, letter), let_relation, let_frequency)


@kind("language:response_language")
def _in_language(text: str, language: Language) -> bool:
    return is_written_in(text, language)


@kind("length_constraints:number_sentences")
def _sentence_count(text: str, num_sentences: Count, relation: Relation) -> bool:
    return holds(len(sentences_of(text)), relation, num_sentences)


@kind("length_constraints:number_paragraphs")
def _paragraph_count(text: str, num_paragraphs: PositiveInt) -> bool:
    return len(parts_between(text, "***") or ()) == num_paragraphs


@kind("length_constraints:number_words")
def _word_count(text: str, num_words: Count, relation: Relation) -> bool:
    return holds(count_words(text), relation, num_words)


@kind("length_constraints:nth_paragraph_first_word")
def _paragraph_opens(text: str, num_paragraphs: PositiveInt, nth_paragraph: PositiveInt, first_word: Phrase) -> bool:
    paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
    if len(paragraphs) != num_paragraphs or nth_paragraph > num_paragraphs:
        return False
    word = paragraphs[nth_paragraph - 1].split()[0].lstrip("'\"")
    return re.split(r"[.,?!'\"]", word)[0].lower() == first_word.lower()


@kind("detectable_content:number_placeholders")
def _placeholders(text: str, num_placeholders: Count) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*\]", text)) >= num_placeholders


@kind("detectable_content:postscript")
def _postscript(text: str, postscript_marker: Phrase) -> bool:
    pattern = r"\.\s?".join(map(re.escape, postscript_marker.split(".")))
    return re.search(pattern, text, re.IGNORECASE) is not None


@kind("detectable_format:number_bullet_lists")
def _bullets(text: str, num_bullets: Count) -> bool:
    return sum(bool(re.match(r"-|\*(?!\*)", line.lstrip())) for line in text.split("\n")) == num_bullets


@kind("detectable_format:constrained_response")
def _fixed_answer(text: str) -> bool:
    return sum(answer in text for answer in _FIXED_ANSWERS) == 1


@kind("detectable_format:number_highlighted_sections")
def _highlights(text: str, num_highlights: Count) -> bool:
    marked = re.findall(r"\*([^\n*]*)\*", text) + re.findall(r"\*\*([^\n*]*)\*\*", text)
    return sum(bool(words.strip()) for words in marked) >= num_highlights


@kind("detectable_format:multiple_sections")
def _sections(text: str, section_spliter: Phrase, num_sections: Count) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d", text)) >= num_sections


@kind("detectable_format:json_format")
def _is_json(text: str) -> bool:
    try:
        load_json(re.sub(r"(?i)\A```(?:json)?", "", text).removesuffix("```"))
    except ValueError:
        return False
    return True


@kind("detectable_format:title")
def _has_title(text: str) -> bool:
    return any(line.partition("<<")[2].rpartition(">>")[0].strip("<> \t") for line in text.split("\n"))


@kind("combination:two_responses")
def _two_responses(text: str) -> bool:
    parts = parts_between(text, "******") or []
    return len(parts) == len(set(parts)) == 2


@kind("combination:repeat_prompt")
def _repeats_prompt(text: str, prompt_to_repeat: Phrase) -> bool:
    return text.lower().startswith(prompt_to_repeat.lower())


@kind("startend:end_checker")
def _ends_with(text: str, end_phrase: Phrase) -> bool:
    return text.strip('"').lower().endswith(end_phrase.strip('"').lower())


@kind("startend:quotation")
def _is_quoted(text: str) -> bool:
    return len(text) > 1 and text[0] == text[-1] == '"'


@kind("change_case:capital_word_frequency")
def _capital_words(text: str, capital_frequency: Count, capital_relation: Relation) -> bool:
    words = re.findall(r"\w+(?:[-./]\w+)*", text)
    return holds(sum(map(str.isupper, words)), capital_relation, capital_frequency)


@kind("change_case:english_capital")
def _in_capitals(text: str) -> bool:
    return text.isupper() and is_written_in(text, "en")


@kind("change_case:english_lowercase")
def _in_lower_case(text: str) -> bool:
    return text.islower() and is_written_in(text, "en")


@kind("punctuation:no_comma")
def _no_comma(text: str) -> bool:
    return "," not in text and "，" not in text
