"""The teachers that a server holds, and putting one request to one of them."""

import uuid
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from mindspeed_reward.errors import InputError, RowError
from mindspeed_reward.pipeline.runner import Runner
from mindspeed_reward.sample import Sample
from mindspeed_reward.scorers.teacher import READ_COLUMN, TeacherScorer, value_count
from mindspeed_reward.server.admission import Refusal
from mindspeed_reward.server.teachers.request import Scored, TeacherRequest
from mindspeed_reward.server.teachers.sglang import Generation
from mindspeed_reward.server.teachers.vllm import Completions, TokenGeneration
from mindspeed_reward.types import Score

TEACHER_ROUTES: dict[str, type[TeacherRequest]] = {
    "/v1/completions": Completions,
    "/inference/v1/generate": TokenGeneration,
    "/generate": Generation,
}


class Teachers:
    """A teacher goes by its name in the config and, unless another teacher has the same, by its model's."""

    def __init__(self, runner: Runner, served_name: str | None = None) -> None:
        """`served_name` is what the user typed for the only teacher, such as a relative path."""
        self._runner = runner
        names = [name for name, scorer in runner.config.scorer_classes().items() if issubclass(scorer, TeacherScorer)]
        models = {name: served_name or runner.scorer(name).settings.model for name in names}
        counts = Counter(models.values())
        self._names = names
        self._by_id = {model: name for name, model in models.items() if counts[model] == 1}
        self._by_id |= {name: name for name in names}

    def listing(self, in_url: str | None) -> dict[str, Any]:
        """The answer to `GET /v1/models`."""
        only = self._pick(in_url, None) if in_url else None
        ids = [model for model, name in self._by_id.items() if only in (None, name)]
        return {"object": "list", "data": [{"id": model, "object": "model", "owned_by": "teacher"} for model in ids]}

    def call(self, request: TeacherRequest, in_url: str | None) -> "TeacherCall":
        return TeacherCall(self._runner, self._pick(in_url, request.model), request)

    def _pick(self, in_url: str | None, in_body: str | None) -> str:
        if not self._names:
            raise Refusal(404, "This server has no teacher. Start it with --teacher, or add one to its config.")
        for given in (in_url, in_body):
            if given is not None and given not in self._by_id:
                raise Refusal(404, f"There is no teacher {given[:200]!r}. This server has {', '.join(self._by_id)}.")
        picked = {self._by_id[given] for given in (in_url, in_body) if given is not None} or set(self._names)
        if len(picked) > 1:
            raise InputError(
                f"The request must name one of the teachers {', '.join(self._names)}: as `model` in the body, "
                "or with a URL that begins /teachers/NAME."
            )
        return picked.pop()


class TeacherCall:
    """One request on its way to one teacher and back."""

    def __init__(self, runner: Runner, name: str, request: TeacherRequest) -> None:
        self._runner = runner
        self._name = name
        self._request = request
        self._teacher: Any = runner.scorer(name)
        self.sequences = [self._tokens(given) for given in request.sequences()]
        self._reads = [request.read(len(tokens), self._teacher.settings.temperature) for tokens in self.sequences]

    @property
    def value_count(self) -> int:
        """How many log-probabilities the reply will hold."""
        return sum(value_count(len(tokens), read) for tokens, read in zip(self.sequences, self._reads, strict=True))

    def start(self) -> Future[list[Score]]:
        samples = [
            Sample(
                id=index,
                group_key=uuid.uuid4().hex,  # a row with no group is cached whole, for the episode's next turn
                prompt_ids=tokens[: read.start],
                response_ids=tokens[read.start :],
                columns={READ_COLUMN: read},
            )
            for index, (tokens, read) in enumerate(zip(self.sequences, self._reads, strict=True))
        ]
        return self._runner.start_scorer(self._name, samples)

    def reply(self, scores: Sequence[Score]) -> Iterator[str]:
        """Raises RowError at once if any sequence failed, as these replies have no place for a failure."""
        scored = []
        for index, (tokens, read, score) in enumerate(zip(self.sequences, self._reads, scores, strict=True)):
            if score.tokens is None:
                raise RowError(f"The teacher could not score sequence {index}: {score.error}.")
            next_id = int(score.tokens["top_ids"][-1, 0]) if read.next_token else None
            next_text = "" if next_id is None else self._teacher.token_text(next_id)
            scored.append(Scored(tokens, read, score.tokens, next_id, next_text))
        return self._request.reply(scored, self._request.model or self._name)

    def _tokens(self, given: list[int] | str) -> list[int]:
        tokens = self._teacher.tokenize(given) if isinstance(given, str) else given
        if not tokens:
            raise InputError("A sequence has no tokens.")
        return tokens
