"""Judging an answer: on the spot where small fractions settle it, and otherwise in a process that can be killed."""

from collections.abc import Callable
from typing import NamedTuple

from mindspeed_reward.scorers.answers.finding import Answer
from mindspeed_reward.scorers.answers.questions import asks_for_all
from mindspeed_reward.scorers.answers.verdicts import Verdict, shown
from mindspeed_reward.scorers.math.arithmetic import Arithmetic, PreciseArithmetic
from mindspeed_reward.scorers.math.comparing import Comparer
from mindspeed_reward.scorers.math.gold import Gold, read_gold
from mindspeed_reward.scorers.math.reading import readings
from mindspeed_reward.scorers.math.values import Quantity, Set, Text, Value, type_name


class Comparison(NamedTuple):
    """One answer and a row's gold ones. They are texts, so that they are cheap to send to a process."""

    answer: Answer
    golds: list[str]
    question: str

    def verdict(self, arithmetic: Arithmetic) -> Verdict:
        """The verdict for the gold that matches, or else for the first."""
        verdicts = []
        for gold in map(read_gold, self.golds):
            verdicts.append(self._against(gold, arithmetic))
            if verdicts[-1].value:
                return verdicts[-1]
        return verdicts[0]

    def _against(self, gold: Gold, arithmetic: Arithmetic) -> Verdict:
        answer = self.answer
        in_words = isinstance(gold.values[0], Text)
        each = [readings(text, answer.source, in_words) for text in answer.texts]
        together = Set(tuple(values[0] for values in each), "or" if answer.has_alternatives else ",")
        offered = each[0] if len(each) == 1 else [together]
        comparer = Comparer(arithmetic, self.question, gold.slack)
        meanings = gold.values
        if isinstance(meanings[0], Set) and asks_for_all(self.question):  # Then `2,5` is not 2.5.
            meanings = tuple(value for value in meanings if isinstance(value, Set))
        pairs = [(wanted, given) for wanted in meanings for given in offered]
        match = next((pair for pair in pairs if comparer.same(*pair)), None)
        wanted, given = match or pairs[0]
        rule = "text" if isinstance(given, Text) else type_name(wanted)
        if not match and isinstance(given, Set) and given.joined_by != "braces" and isinstance(wanted, Quantity):
            rule = "hedge"
        return Verdict(match is not None, rule, describe(wanted, gold.text), describe(given, ", ".join(answer.texts)))


def describe(value: Value, text: str) -> str:
    """How a text was read, for a reason."""
    if not isinstance(value, Quantity):
        return f"the {type_name(value)} `{shown(text)}`"
    unit = f" with the unit `{value.unit}`" if value.unit else ""
    return f"the {type_name(value)} `{shown(''.join(value.spelling))}`{unit}"


def load_checker() -> Callable[[Comparison], Verdict | None]:
    """What a pool's process runs. Its result is None if it ran out of memory."""
    arithmetic = PreciseArithmetic()

    def check(comparison: Comparison) -> Verdict | None:
        try:
            return comparison.verdict(arithmetic)
        except MemoryError:
            return None

    return check
