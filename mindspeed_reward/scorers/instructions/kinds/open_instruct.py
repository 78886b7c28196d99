"""The 29 kinds that open-instruct's IF-RLVR set adds to IFEval's. One of them is IFEval's under a second id."""

import re
from itertools import pairwise

from pydantic import PositiveInt

from mindspeed_reward.scorers.instructions.kinds.table import Count, Phrase, Relation, holds, kind
from mindspeed_reward.scorers.instructions.splitting import (
    has_word,
    occurrences,
    parts_between,
    same_text,
    sentences_of,
    words_of,
)


@kind("copy:repeat_phrase")
def _varies_phrase(text: str, phrase: Phrase, small_n: PositiveInt) -> bool:
    """The phrase stands `small_n` times, each time with one of its inner words replaced."""
    wanted, words = words_of(phrase), words_of(text)
    changes = []
    for start in range(len(words) - len(wanted) + 1):
        found = words[start : start + len(wanted)]
        if found[:1] == wanted[:1] and found[-1:] == wanted[-1:]:
            changes.append(sum(word != original for word, original in zip(found, wanted, strict=True)))
    return changes == [1] * len(changes) and len(changes) == small_n


@kind("copy:copy", "copy:copying_simple")
def _is_copy(text: str, prompt_to_repeat: Phrase) -> bool:
    return same_text(text, prompt_to_repeat)


@kind("copy:copying_multiple")
def _is_several_copies(text: str, prompt_to_repeat: Phrase, N: PositiveInt) -> bool:
    copies = text.split("******")
    return len(copies) == N and all(same_text(copy, prompt_to_repeat) for copy in copies)


@kind("new:copy_span_idx")
def _is_span_of_characters(text: str, prompt_to_repeat: str, n_start: Count, n_end: Count) -> bool:
    # The prompt includes the character at `n_end`, and the set's own checker leaves it out.
    return any(same_text(text, prompt_to_repeat[n_start:end]) for end in (n_end, n_end + 1))


@kind("detectable_format:sentence_hyphens")
def _joins_sentences_with_hyphens(text: str) -> bool:
    return len(sentences_of(text)) == 1 and not re.search(r"\s-|-\s|[a-z][.?!][A-Z]", text)


@kind("detectable_format:square_brackets")
def _brackets_each_word(text: str) -> bool:
    return all(re.fullmatch(r"\[.+\][.,;:!?]?", word) for word in text.split())


@kind("detectable_format:bigram_wrapping")
def _wraps_pairs_of_words(text: str) -> bool:
    """The last word may be left over, with or without brackets."""
    words = text.split()
    pairs = list(zip(words[::2], words[1::2], strict=False))
    return bool(pairs) and all(re.fullmatch(r"<<[^<>]+ [^<>]+>>[.,;:!?]?", " ".join(pair)) for pair in pairs)


@kind("keywords:no_adjacent_consecutive")
def _avoids_consecutive_initials(text: str) -> bool:
    pairs = pairwise(word[0] for word in words_of(text))
    return not any(first.isalpha() and ord(second) == ord(first) + 1 for first, second in pairs)


@kind("keywords:word_once")
def _has_keyword_once(text: str, keyword: Phrase) -> bool:
    return occurrences(text, keyword) == 1


@kind("keywords:word_count_different_numbers")
def _has_keyword_so_often(text: str, prompt: str, keyword: Phrase, frequency: Count, relation: Relation) -> bool:
    # The set's prompts leave the relation out. Under "less than", it would pay only a response that disobeys them.
    if relation == "less than" and f"{keyword} should appear {frequency} times" in prompt:
        return occurrences(text, keyword) == frequency
    return holds(occurrences(text, keyword), relation, frequency)


@kind("keywords:exclude_word_harder")
def _avoids_word(text: str, keyword: Phrase) -> bool:
    return not has_word(text, keyword)


@kind("keywords:palindrome")
def _has_palindrome(text: str) -> bool:
    """A word of one letter is none."""
    return any(len(word) > 1 and word == word[::-1] for word in words_of(text))


@kind("keywords:keyword_specific_position", "words:keywords_specific_position")
def _has_keyword_at(text: str, keyword: Phrase, n: PositiveInt, m: PositiveInt) -> bool:
    """It is word `m` of sentence `n`."""
    sentence = "".join(sentences_of(text)[n - 1 : n])
    return words_of(sentence)[m - 1 : m] == [keyword.lower()]


@kind("keywords:start_end")
def _ends_as_it_starts(text: str) -> bool:
    words = words_of(text)
    return len(words) > 1 and words[0] == words[-1] and text[-1].isalnum()


@kind("paragraphs:paragraphs")
def _has_two_divided_paragraphs(text: str) -> bool:
    return len(parts_between(text, "***") or ()) == 2


@kind("paragraphs:paragraphs2")
def _has_two_paragraphs(text: str) -> bool:
    return len(parts_between(text, "\n\n") or ()) == 2


@kind("first_word:first_word_answer")
def _starts_with_word(text: str, first_word: Phrase) -> bool:
    return words_of(text)[:1] == [first_word.lower()]


@kind("first_word:first_word_sent")
def _starts_each_sentence_with(text: str, first_word: Phrase) -> bool:
    return all(_starts_with_word(sentence, first_word) for sentence in sentences_of(text))


@kind("last_word:last_word_answer")
def _ends_with_word(text: str, last_word: Phrase) -> bool:
    return words_of(text)[-1:] == [last_word.lower()]


@kind("last_word:last_word_sent")
def _ends_each_sentence_with(text: str, last_word: Phrase) -> bool:
    return all(_ends_with_word(sentence, last_word) for sentence in sentences_of(text))


@kind("punctuation:punctuation_dot")
def _has_no_dot(text: str) -> bool:
    return "." not in text and "。" not in text


@kind("punctuation:punctuation_exclamation")
def _has_no_exclamation_mark(text: str) -> bool:
    return "!" not in text and "！" not in text


@kind("letters:letter_counting")
def _has_so_many_letters(text: str, N: Count, relation: Relation) -> bool:
    return holds(sum(map(str.isalpha, text)), relation, N)


@kind("count:lowercase_counting")
def _has_few_lower_case_words(text: str, N: Count) -> bool:
    return sum(map(str.islower, re.findall(r"\w+", text))) <= N


@kind("count:counting_composition")
def _has_three_equal_paragraphs(text: str, n_sent: PositiveInt, n_words: PositiveInt) -> bool:
    # The prompt spells the divider with spaces.
    paragraphs = parts_between(text.replace("* * *", "***"), "***") or []
    lengths = [[len(words_of(sentence)) for sentence in sentences_of(paragraph)] for paragraph in paragraphs]
    return len(lengths) == 3 and all(len(own) == n_sent and set(own) == {n_words} for own in lengths)


@kind("count:count_unique")
def _repeats_no_word(text: str) -> bool:
    words = words_of(text)
    return len(words) == len(set(words))


@kind("count:count_increment_word")
def _has_keywords_once_and_twice(text: str, keyword1: Phrase, keyword2: Phrase) -> bool:
    return (occurrences(text, keyword1), occurrences(text, keyword2)) == (1, 2)
