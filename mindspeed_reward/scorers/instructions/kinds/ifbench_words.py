"""IFBench's kinds that count and order words and sentences."""

import math
import re
from collections import Counter
from itertools import groupby, pairwise
from string import ascii_lowercase

from pydantic import PositiveInt

from mindspeed_reward.scorers.instructions.kinds.table import Count, Percentage, Phrase, kind
from mindspeed_reward.scorers.instructions.kinds.word_lists import CONJUNCTIONS, FIRST_NAMES, PRONOUNS, STOP_WORDS
from mindspeed_reward.scorers.instructions.language import count_syllables, starts_with_verb
from mindspeed_reward.scorers.instructions.splitting import (
    count_words,
    has_word,
    lines_of,
    occurrences,
    sentences_of,
    words_of,
)

_JAPANESE = re.compile(r"[\u3040-\u30ff\u4e00-\u9fff]")
_OVERLAP_TOLERANCE = 2  # percentage points


def _letters(word: str) -> str:
    return "".join(filter(str.isalnum, word))


@kind("count:word_count_range")
def _has_length_within(text: str, min_words: Count, max_words: Count) -> bool:
    return min_words <= count_words(text) <= max_words


@kind("count:unique_word_count")
def _has_distinct_words(text: str, N: Count) -> bool:
    return len(set(words_of(text))) >= N


@kind("count:conjunctions")
def _has_distinct_conjunctions(text: str, small_n: Count) -> bool:
    return len(CONJUNCTIONS.intersection(words_of(text))) >= small_n


@kind("count:person_names")
def _has_distinct_names(text: str, N: Count) -> bool:
    return len(FIRST_NAMES.intersection(re.findall(r"\w+", text))) >= N


@kind("count:pronouns")
def _has_pronouns(text: str, N: Count) -> bool:
    return sum(word in PRONOUNS for word in re.findall(r"[\w-]+", text.lower())) >= N


@kind("count:numbers")
def _has_so_many_numbers(text: str, N: Count) -> bool:
    """1,000.5, 10:30 and 2024-05-01 are one number each."""
    return len(re.findall(r"\d+(?:[.,:/-]\d+)*", text)) == N


@kind("count:keywords_multiple")
def _has_five_keywords(
    text: str, keyword1: Phrase, keyword2: Phrase, keyword3: Phrase, keyword4: Phrase, keyword5: Phrase
) -> bool:
    counts = [occurrences(text, keyword) for keyword in (keyword1, keyword2, keyword3, keyword4, keyword5)]
    return counts == [1, 2, 3, 5, 7]


@kind("count:words_japanese")
def _has_japanese_at_intervals(text: str, N: PositiveInt) -> bool:
    """A number may stand in the place of a Japanese word."""
    return all(_JAPANESE.search(word) or word.isdigit() for word in words_of(text)[N - 1 :: N])


@kind("ratio:stop_words")
def _has_few_stop_words(text: str, percentage: Percentage) -> bool:
    words = re.findall(r"\w+", text.lower())
    return bool(words) and 100 * sum(word in STOP_WORDS for word in words) <= percentage * len(words)


@kind("ratio:overlap")
def _overlaps_reference(text: str, reference_text: str, percentage: Percentage) -> bool:
    """The share of its runs of three characters that the reference has too."""
    own, reference = ({whole[at : at + 3] for at in range(len(whole) - 2)} for whole in (text, reference_text))
    return bool(own) and abs(100 * len(own & reference) / len(own) - percentage) <= _OVERLAP_TOLERANCE


def _sentences_by_mark(text: str) -> Counter[str]:
    return Counter(sentence.rstrip("\"'”’)]*")[-1:] for sentence in sentences_of(text))


@kind("ratio:sentence_type")
def _has_two_statements_a_question(text: str) -> bool:
    marks = _sentences_by_mark(text)
    return marks["."] == 2 * marks["?"] > 0


@kind("ratio:sentence_balance")
def _balances_sentence_types(text: str) -> bool:
    marks = _sentences_by_mark(text)
    return marks["."] == marks["?"] == marks["!"] > 0


@kind("ratio:sentence_words")
def _has_three_equal_sentences(text: str) -> bool:
    """They are equally long, and no word stands in two of them."""
    sentences = sentences_of(text)
    words = [word for sentence in sentences for word in set(words_of(sentence))]
    return len(sentences) == 3 and len(set(map(len, sentences))) == 1 and len(words) == len(set(words))


@kind("sentence:keyword")
def _has_keyword_in_sentence(text: str, word: Phrase, N: PositiveInt) -> bool:
    return any(has_word(sentence, word) for sentence in sentences_of(text)[N - 1 : N])


@kind("sentence:increment")
def _lengthens_each_sentence(text: str, small_n: Count) -> bool:
    lengths = [len(words_of(sentence)) for sentence in sentences_of(text)]
    return all(second - first == small_n for first, second in pairwise(lengths))


@kind("sentence:alliteration_increment")
def _alliterates_more_each_sentence(text: str) -> bool:
    def alliterating_words(sentence: str) -> int:
        runs = (len(list(run)) for _, run in groupby(word[0] for word in words_of(sentence)))
        return sum(length for length in runs if length > 1)

    return all(first < second for first, second in pairwise(map(alliterating_words, sentences_of(text))))


@kind("words:alphabet")
def _walks_the_alphabet(text: str) -> bool:
    places = [ascii_lowercase.find(word[0]) for word in words_of(text)]
    return min(places, default=-1) >= 0 and all((second - first) % 26 == 1 for first, second in pairwise(places))


@kind("words:vowel")
def _uses_three_vowels(text: str) -> bool:
    return "\n" not in text and len(set(text.lower()) & set("aeiou")) <= 3


@kind("words:consonants")
def _has_cluster_in_each_word(text: str) -> bool:
    words = words_of(text)
    return bool(words) and all(re.search(r"[b-df-hj-np-tv-z]{2}", word) for word in words)


@kind("words:palindrome")
def _has_ten_palindromes(text: str) -> bool:
    return sum(len(word) >= 5 and word == word[::-1] for word in map(_letters, words_of(text))) >= 10


@kind("words:prime_lengths")
def _has_prime_lengths(text: str) -> bool:
    def is_prime(number: int) -> bool:
        return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))

    lengths = {len(_letters(word)) for word in words_of(text)}
    return bool(lengths) and all(map(is_prime, lengths))


@kind("words:start_verb")
def _starts_with_verb(text: str) -> bool:
    return starts_with_verb(words_of(text))


@kind("words:repeats")
def _repeats_words_little(text: str, small_n: Count) -> bool:
    return max(Counter(words_of(text)).values(), default=0) <= small_n


@kind("words:odd_even_syllables")
def _alternates_syllables(text: str) -> bool:
    parities = (count_syllables(_letters(word)) % 2 for word in words_of(text))
    return all(first != second for first, second in pairwise(parities))


@kind("words:no_consecutive")
def _avoids_equal_initials(text: str) -> bool:
    return all(first[0] != second[0] for first, second in pairwise(words_of(text)))


@kind("words:last_first")
def _chains_sentences(text: str) -> bool:
    return all(first and first[-1:] == second[:1] for first, second in pairwise(map(words_of, sentences_of(text))))


@kind("words:paragraph_last_first")
def _ends_paragraphs_as_they_start(text: str) -> bool:
    return all(words[:1] == words[-1:] for words in map(words_of, lines_of(text)))


@kind("words:words_position")
def _has_keyword_near_both_ends(text: str, keyword: Phrase) -> bool:
    words = words_of(text)
    return len(words) > 1 and words[1] == words[-2] == keyword.lower()
