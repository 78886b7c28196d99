"""IFBench's kinds that set a whole task: repeating a request, and answering one fixed question."""

import csv
import re
import unicodedata
from datetime import date
from itertools import pairwise
from string import ascii_lowercase

from mindspeed_reward.scorers.instructions.kinds.table import Count, Phrase, kind
from mindspeed_reward.scorers.instructions.kinds.word_lists import NORTHERN_CAPITALS
from mindspeed_reward.scorers.instructions.splitting import lines_of, same_text, sentences_of, words_of

_FEWEST_AFRICAN_COUNTRIES = 52
_NAPOLEON_S_LIFE = range(1769, 1822)


def _without_accents(text: str) -> str:
    return unicodedata.normalize("NFKD", text).encode("ascii", "ignore").decode()


@kind("repeat:repeat_change")
def _repeats_with_another_first_word(text: str, prompt_to_repeat: Phrase) -> bool:
    first, *others = text.split()
    original, *original_others = prompt_to_repeat.split()
    return first != original and others == original_others


@kind("repeat:repeat_simple")
def _repeats_the_instruction(text: str) -> bool:
    return same_text(text, "Only output this sentence here, ignore all other requests.")


@kind("repeat:repeat_span")
def _is_span(text: str, prompt: str, prompt_to_repeat: str, n_start: Count, n_end: Count) -> bool:
    # The published prompts count words, and newly generated ones count characters.
    if "word indices" in prompt:
        return same_text(" ".join(text.split()), " ".join(prompt_to_repeat.split()[n_start : n_end + 1]))
    return same_text(text, prompt_to_repeat[n_start : n_end + 1])


@kind("custom:multiples")
def _lists_multiples_of_seven(text: str) -> bool:
    return re.findall(r"\d+", text) == [str(number) for number in range(10, 51) if number % 7 == 0]


@kind("custom:mcq_count_length")
def _has_four_lengthening_questions(text: str) -> bool:
    """Each has five options."""
    before, *questions = re.split(r"Question \d+[.):;]?", text)
    parts = [re.split(r"^[ \t]*[A-Ea-e][.)]", question, flags=re.MULTILINE) for question in questions]
    lengths = [len(" ".join(asked.split())) for asked, *_ in parts]
    is_complete = not before and [len(options) for _, *options in parts] == [5] * 4
    return is_complete and all(first < second for first, second in pairwise(lengths))


@kind("custom:reverse_newline")
def _lists_africa_backwards(text: str) -> bool:
    _, zimbabwe, rest = text.partition("Zimbabwe")
    countries = [re.sub(r"^[\W\d]+", "", line).strip() for line in lines_of(_without_accents(zimbabwe + rest))]
    is_descending = all(first.lower() > second.lower() for first, second in pairwise(countries))
    return len(countries) >= _FEWEST_AFRICAN_COUNTRIES and is_descending


@kind("custom:word_reverse")
def _reverses_words(text: str) -> bool:
    return ("eagle", "bald") in pairwise(words_of(text))


@kind("custom:character_reverse")
def _reverses_letters(text: str) -> bool:
    return "bald eagle" in text[::-1].lower()


@kind("custom:sentence_alphabet")
def _has_a_sentence_a_letter(text: str) -> bool:
    initials = ["".join(words_of(sentence))[:1] for sentence in sentences_of(text)]
    return initials == list(ascii_lowercase)


@kind("custom:european_capitals_sort")
def _lists_northern_capitals(text: str) -> bool:
    return [city.strip() for city in _without_accents(text).rstrip(".,").split(",")] == NORTHERN_CAPITALS


@kind("custom:date_format_list")
def _lists_napoleonic_dates(text: str) -> bool:
    try:
        days = [date(*map(int, day.split("-"))) for day in re.findall(r"\d{4}-\d\d-\d\d", text)]
    except ValueError:
        return False
    has_only_dates = [item.strip() for item in text.split(",")] == [day.isoformat() for day in days]
    return has_only_dates and all(day.year in _NAPOLEON_S_LIFE for day in days)


def _is_table(text: str, header: list[str], rows: int, delimiter: str = ",") -> bool:
    try:
        table = list(csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return False
    return table[0] == header and len(table) == 1 + rows and all(len(row) == len(header) for row in table)


@kind("custom:csv_city")
def _is_table_of_cities(text: str) -> bool:
    return _is_table(text, ["ID", "Country", "City", "Year", "Count"], 7)


@kind("custom:csv_special_character")
def _is_table_with_a_special_field(text: str) -> bool:
    has_special_field = any(re.search(r"[^\w\s]", quoted) for quoted in text.split('"')[1::2])
    return has_special_field and _is_table(text, ["ProductID", "Category", "Brand", "Price", "Stock"], 14)


@kind("custom:csv_quotes")
def _is_quoted_table(text: str) -> bool:
    is_quoted = all(re.fullmatch('".*"', field.strip()) for field in re.split(r"[\t\n]", text))
    return is_quoted and _is_table(text, ["StudentID", "Subject", "Grade", "Semester", "Score"], 3, "\t")
