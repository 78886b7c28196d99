"""A short answer against its aliases."""

import re
from typing import Literal, TypeAlias

from pydantic import Field

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.answers.boxes import LONGEST_ANSWER
from mindspeed_reward.scorers.answers.finding import ANY_TEXT, Answer, find_answer
from mindspeed_reward.scorers.answers.gold import is_laid_out, is_stored_list, stored_list
from mindspeed_reward.scorers.answers.hedges import ALTERNATIVE
from mindspeed_reward.scorers.answers.questions import asks_for_list, question_of
from mindspeed_reward.scorers.answers.tags import tagged_answers
from mindspeed_reward.scorers.answers.verdicts import Verdict, as_score, cut_off, no_answer, shown
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.columns import bad_column, plain_data
from mindspeed_reward.scorers.qa.aliases import read_aliases
from mindspeed_reward.scorers.qa.hedges import SENTENCE_BREAK, hedges
from mindspeed_reward.scorers.qa.words import f1, position, units_agree, words_of
from mindspeed_reward.types import Score

_LATEX_TEXT = re.compile(r"\\(?:text[a-z]{0,2}|mathrm) ?\{([^{}]*)\}|\\([ #%&$_])")
_QUOTES = ('""', "''", "``", "“”", "‘’", "「」", "«»")


class QaSettings(Scorer.Settings):
    type: str = "qa"
    # The column with the right answer, or a list of its aliases.
    answer: str = "answer"
    # `exact` ignores case, articles and punctuation, and `verbatim` only surrounding space and quotes. `f1` is the
    # overlap of words, and `contains` looks for an alias's words in a row.
    metric: Literal["exact", "verbatim", "f1", "contains"] = "exact"
    # Under `contains`, the words that an answer may have beyond the alias. A long enough one contains anything.
    max_extra_words: int = Field(default=50, ge=0)


class QaScorer(Scorer):
    """Compares a response's final answer with each of the gold's aliases, and gives the best match."""

    Settings: TypeAlias = QaSettings
    is_check = True

    def __init__(self, settings: QaSettings) -> None:
        super().__init__(settings)
        self.required_columns = (settings.answer,)

    def score(self, sample: Sample) -> Score:
        final = sample.final_answer
        if final is None:
            return NO_TEXT
        column = plain_data(sample.columns.get(self.settings.answer))
        try:
            aliases = read_aliases(column)
        except ValueError as error:
            return bad_column(self.settings.answer, error)
        if not aliases:
            return bad_column(self.settings.answer, "has no answer. Give one, or leave such rows out with `when`")
        if final.cut_off:
            return cut_off(_described(aliases))
        answer = self._find(final.text, aliases)
        if not answer.texts:
            return no_answer(_described(aliases))
        gives_list = len(stored_list(answer.texts[-1][:LONGEST_ANSWER]) or ()) > 1
        if is_stored_list(column) and (gives_list or asks_for_list(question_of(sample))):
            verdicts = [self._compare_lists(text, column) for text in answer.texts]
        else:
            verdicts = [self._compare(text, aliases) for text in answer.texts]
        # Of answers that are offered side by side, the worst counts.
        return as_score(min(verdicts), answer)

    def _find(self, text: str, aliases: list[str]) -> Answer:
        answer = find_answer(text, ANY_TEXT._replace(has_lines=any(map(is_laid_out, aliases))))
        if answer.source in ("statement", "json", "box"):
            # The right answer may itself hold a marker, as the title "The Answer Is Blowing" does.
            tagged = tagged_answers(text)
            if all(self._equals_any(whole, aliases) for whole in tagged or [text]):
                return Answer(tuple(tagged or [text]), "tag" if tagged else "text")
        if answer.source == "box":
            return answer._replace(texts=tuple(map(_without_latex, answer.texts)))
        if answer.source == "statement":
            texts = [whole if self._equals_any(whole, aliases) else _first_sentence(whole) for whole in answer.texts]
            return answer._replace(texts=tuple(texts))
        return answer

    def _equals_any(self, answer: str, aliases: list[str]) -> bool:
        if self.settings.metric == "verbatim":
            return _unquoted(answer) in map(_unquoted, aliases)
        if len(answer) > LONGEST_ANSWER + 2 * max(map(len, aliases)):
            return False
        words = words_of(answer)
        aliases = [_without_latex(alias) for alias in aliases]
        return any(words == words_of(alias) and units_agree(answer, alias) for alias in aliases)

    def _compare(self, answer: str, aliases: list[str]) -> Verdict:
        metric, most_extra = self.settings.metric, self.settings.max_extra_words
        verdict = Verdict(0.0, metric, _described(aliases), f"the text `{shown(answer)}`")
        if self._equals_any(answer, aliases):
            return verdict._replace(value=1.0)
        if metric in ("exact", "verbatim") or len(answer) > LONGEST_ANSWER + 20 * most_extra:
            return verdict
        words = words_of(answer)
        known = {word for alias in aliases for word in words_of(alias)}
        unhedged = [alias for alias in aliases if not hedges(answer, words, alias, known)]
        if not unhedged:
            return verdict._replace(rule="hedge")
        wanted = [words_of(alias) for alias in unhedged if units_agree(answer, alias)]
        if metric == "f1":
            return verdict._replace(value=max((f1(words, alias) for alias in wanted), default=0.0))
        long_enough = [alias for alias in wanted if len(words) - len(alias) <= most_extra]
        return verdict._replace(value=float(any(position(words, alias) is not None for alias in long_enough)))

    def _compare_lists(self, answer: str, gold: str) -> Verdict:
        """For a gold that is itself a list: the same items, in the same order."""
        wanted = [str(item) for item in stored_list(gold) or ()]
        given = [str(item) for item in stored_list(answer) or answer.split(",")]
        if self.settings.metric == "verbatim":
            is_same = self._equals_any(answer, [gold])
        else:
            is_same = len(given) == len(wanted) and all(map(self._equals_any, given, ([item] for item in wanted)))
        return Verdict(float(is_same), "sequence", f"the list `{shown(gold)}`", f"the text `{shown(answer)}`")


def _described(aliases: list[str]) -> str:
    return f"the text `{shown(aliases[0])}`" if len(aliases) == 1 else f"the aliases `{shown(' | '.join(aliases))}`"


def _first_sentence(statement: str) -> str:
    """ "Paris" of "Paris. It is on the Seine." A second guess stays, and so does the rest of a name."""
    first, *rest = SENTENCE_BREAK.split(statement, 1)
    return first if rest and not ALTERNATIVE.search(rest[0]) and rest[0].count(" ") > 1 else statement


def _without_latex(text: str) -> str:
    for _ in range(2):  # An escape may stand inside `\text{}`.
        text = _LATEX_TEXT.sub(r"\1\2", text)
    return text


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if len(text) > 2 and text[0] + text[-1] in _QUOTES else text
