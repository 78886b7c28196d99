"""What GET /metrics shows."""

from collections.abc import Callable, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, Summary, generate_latest

from mindspeed_reward.types import Reward

_SECONDS = (0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class ServerMetrics:
    """The counters behind `GET /metrics`."""

    def __init__(self, queued: Callable[[], float]) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        shared: dict = {"namespace": "mindspeed_reward", "registry": self._registry}
        self._requests = Counter("requests", "Scoring requests answered.", ["route", "status"], **shared)
        self._seconds = Histogram("request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, **shared)
        self._rows = Counter("rows", "Responses scored, by status.", ["status"], **shared)
        self._scores = Summary("score", "Each scorer's unweighted scores.", ["scorer"], **shared)
        self._errors = Counter("errors", "Each scorer's errors, also those covered by on_error.", ["scorer"], **shared)
        self._counts = Counter("scorer_counts", "What scorers count, such as tokens.", ["scorer", "name"], **shared)
        Gauge("queued_rows", "Responses accepted and not yet answered.", **shared).set_function(queued)
        for status in ("ok", "failed", "skipped"):
            self._rows.labels(status)

    def add_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def add_rewards(self, rewards: Sequence[Reward]) -> None:
        for reward in rewards:
            self._rows.labels(reward.status).inc()
            for scorer, score in reward.scores.items():
                if score is not None:
                    self._scores.labels(scorer).observe(score)
            for scorer in reward.errors:
                self._errors.labels(scorer).inc()

    def add_counts(self, runner_metrics: Mapping[str, float]) -> None:
        for key, count in runner_metrics.items():
            if key.startswith("counts/"):
                self._counts.labels(*key.removeprefix("counts/").rsplit("/", 1)).inc(count)

    def text(self) -> bytes:
        return generate_latest(self._registry)
