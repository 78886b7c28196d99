"""The share of a response's letters that belong to one script."""

import re
from typing import Literal, TypeAlias

from pydantic import field_validator

from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.base import NO_TEXT, Scorer
from mindspeed_reward.settings import Number
from mindspeed_reward.tokens.words import HAN, KANA, THAI, normalized
from mindspeed_reward.types import Score

_SCRIPTS = {
    "chinese": HAN,
    "japanese": HAN + KANA,
    "korean": "\u1100-\u11ff\u3130-\u318f\uac00-\ud7af",
    "latin": "A-Za-z\u00c0-\u02af\u1e00-\u1eff",
    "cyrillic": "\u0400-\u052f",
    "greek": "\u0370-\u03ff\u1f00-\u1fff",
    "arabic": "\u0600-\u06ff\u0750-\u077f\u08a0-\u08ff",
    "hebrew": "\u0590-\u05ff",
    "devanagari": "\u0900-\u097f",
    "thai": THAI,
}
# No part can run past its own opening mark, so the search takes linear time.
_CODE = re.compile(
    r"""
      ```(?:(?!```).)*```  |  `[^`\n]+`
    | \$\$[^$]+\$\$  |  \$(?!\s)[^$\n]+(?<!\s)\$(?!\d)
    | \\\((?:(?!\\[()]).)*\\\)  |  \\\[(?:(?!\\[\[\]]).)*\\\]
    | \\[A-Za-z]+  |  </?(?:think|answer)>
    """,
    re.DOTALL | re.VERBOSE,
)


Script = Literal[
    "chinese", "japanese", "korean", "latin", "cyrillic", "greek", "arabic", "hebrew", "devanagari", "thai"
]


class LanguageRatioSettings(Scorer.Settings):
    type: str = "language_ratio"
    # The script whose share of the letters is the score.
    script: Script = "chinese"
    # Whether code and LaTeX, which have no language, are left out of the count.
    ignore_code: bool = True
    # The score of a response with no letters; None is "does not apply".
    empty: Number | None = 0.0

    @field_validator("script", mode="before")
    @classmethod
    def _ignore_case(cls, script: object) -> object:
        return script.lower() if isinstance(script, str) else script


class LanguageRatioScorer(Scorer):
    """The `language_ratio` scorer."""

    Settings: TypeAlias = LanguageRatioSettings
    shapes_only = True

    def __init__(self, settings: LanguageRatioSettings) -> None:
        super().__init__(settings)
        self._script = re.compile(f"[{_SCRIPTS[settings.script]}]+")

    def score(self, sample: Sample) -> Score:
        text = sample.written_text
        if text is None:
            return NO_TEXT
        if self.settings.ignore_code:
            text = _CODE.sub(" ", text)
        letters = "".join(filter(str.isalpha, normalized("NFKC", text)))
        if not letters:
            return Score(self.settings.empty, reason="The response has no letters to count.")
        count = sum(map(len, self._script.findall(letters)))
        reason = f"Of its {len(letters):,} letters, {count:,} are {self.settings.script.capitalize()}."
        return Score(count / len(letters), reason=reason)
