"""The lines that close a run."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from mindspeed_reward.types import Reward

_MAX_MESSAGE_CHARACTERS = 300


@dataclass
class Summary:
    """The counts of one file's results."""

    groups: int = 0
    # Responses whose results came from an earlier run.
    resumed: int = 0
    # This run's, from Runner.metrics().
    metrics: Mapping[str, float] = field(default_factory=dict)
    statuses: Counter[str] = field(default_factory=Counter)
    truncated: int = 0
    mean_reward: float = 0.0
    failures: Counter[str] = field(default_factory=Counter)
    first_failures: dict[str, str] = field(default_factory=dict)

    def count(self, rewards: Iterable[Reward]) -> None:
        for reward in rewards:
            self.statuses[reward.status] += 1
            self.truncated += any("truncated_tokens" in extras for extras in reward.extras.values())
            if reward.reward is not None:
                self.mean_reward += (reward.reward - self.mean_reward) / self.statuses["ok"]
            for scorer, message in reward.errors.items():
                self.failures[scorer] += 1
                self.first_failures.setdefault(scorer, f"row {reward.id!r}: {message}"[:_MAX_MESSAGE_CHARACTERS])

    def lines(self) -> list[str]:
        statuses = self.statuses
        lines = [
            f"Scored {counted(statuses.total(), 'response')} in {counted(self.groups, 'group')}: "
            f"{statuses['ok']:,} ok, {statuses['failed']:,} failed, {statuses['skipped']:,} skipped, "
            f"{self.truncated:,} truncated.",
        ]
        mean = f"Mean reward {self.mean_reward:.4g}. " if statuses["ok"] else ""
        resumed = f", after resuming with {self.resumed:,} done" if self.resumed else ""
        lines.append(f"{mean}Scoring took {self.metrics.get('seconds', 0):.1f} s{resumed}.")
        lines += count_lines(self.metrics)
        for scorer, count in self.failures.items():
            lines.append(f"{scorer}: failed on {counted(count, 'response')}, such as {self.first_failures[scorer]}")
        return lines


def count_lines(metrics: Mapping[str, float]) -> list[str]:
    """How much each model computed, and how often each check was stopped."""
    lines = []
    for key, count in metrics.items():
        if key.startswith("counts/") and key.endswith("/tokens_given") and count:
            scorer = key.removeprefix("counts/").removesuffix("/tokens_given")
            computed = metrics[f"counts/{scorer}/tokens_computed"]
            lines.append(
                f"{scorer}: computed {computed:,.0f} of {count:,.0f} tokens given ({computed / count:.0%}), "
                f"at {count / metrics[f'seconds/{scorer}']:,.0f} given tokens a second."
            )
        if key.startswith("counts/") and key.endswith("/timeouts"):
            scorer = key.removeprefix("counts/").removesuffix("/timeouts")
            crashed = metrics.get(f"counts/{scorer}/crashes", 0)
            if crashed or count:
                lines.append(f"{scorer}: {count:,.0f} timed out and {crashed:,.0f} crashed, and each scored 0.")
    return lines


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
