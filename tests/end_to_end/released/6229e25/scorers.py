import os

from mindspeed_reward import Sample, Score, Scorer


class Seen(Scorer):
    """Notes every field of a sample that the manual names."""

    class Settings(Scorer.Settings):
        word: str = "please"

    def score(self, sample: Sample) -> Score:
        if "unlucky" in sample.response_text and not os.environ.get("LUCKY"):
            raise ValueError("no luck")
        names = ("id", "index", "group", "prompt", "response", "messages", "tools", "response_text", "written_text")
        extras = {name: getattr(sample, name) for name in names}
        extras["calls"] = [[call.name, call.arguments] for call in sample.tool_calls]
        extras["last_turn"] = sample.last_turn
        return Score(float(self.settings.word in sample.response_text), None, extras)


class Shortest(Scorer):
    def score_group(self, samples: list[Sample]) -> list[float]:
        least = min(len(sample.response_text) for sample in samples)
        return [float(len(sample.response_text) == least) for sample in samples]
