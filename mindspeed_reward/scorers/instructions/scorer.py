"""Whether a response follows the instructions that its row lists, as IFEval, IFBench and open-instruct write them."""

from typing import Literal, TypeAlias

from mindspeed_reward.sample import CUT_OFF_REASON, Sample
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.scorers.instructions.language import load_libraries
from mindspeed_reward.scorers.instructions.reading import read_instructions
from mindspeed_reward.types import Score


class InstructionsSettings(Scorer.Settings):
    type: str = "instructions"
    # `all` gives 1 only if every instruction is followed, and `share` gives the share that are.
    credit: Literal["all", "share"] = "all"
    # IFEval's loose mode: a response may also pass without its first line, its last line or its asterisks.
    loose: bool = False


class InstructionsScorer(Scorer):
    """The `instructions` scorer."""

    Settings: TypeAlias = InstructionsSettings
    is_check = True

    def __init__(self, settings: InstructionsSettings) -> None:
        super().__init__(settings)
        load_libraries()

    def score(self, sample: Sample) -> Score:
        answer = sample.final_answer
        if answer is None:
            return NO_TEXT
        try:
            instructions = read_instructions(sample)
        except ValueError as error:
            return Score(error=str(error))
        versions = _loosened(answer.text) if self.settings.loose else [answer.text]
        # Saying nothing follows no instruction, though it has no commas.
        followed = [any(map(instruction.is_followed_by, filter(None, versions))) for instruction in instructions]
        value = sum(followed) / len(followed) if self.settings.credit == "share" else float(all(followed))
        missed = [
            str(instruction) for instruction, is_followed in zip(instructions, followed, strict=True) if not is_followed
        ]
        reason = f"The response does not follow {'; '.join(missed)}." if missed else "Every instruction is followed."
        return Score(value, extras={"followed": followed}, reason=CUT_OFF_REASON if answer.cut_off else reason)


def _loosened(text: str) -> list[str]:
    lines = text.split("\n")
    cuts = ["\n".join(kept).strip() for kept in (lines, lines[1:], lines[:-1], lines[1:-1])]
    return cuts + [cut.replace("*", "").strip() for cut in cuts]
