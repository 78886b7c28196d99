"""The token budget of a micro-batch, which falls when memory runs out and later climbs back."""

_FIRST_PATIENCE = 4  # calls
_LONGEST_PATIENCE = 1024


class TokenBudget:
    """The current budget. It counts calls and not seconds, so the ranks of a replica agree without talking."""

    def __init__(self, usual: int) -> None:
        self.tokens = self._usual = usual
        self._patience = _FIRST_PATIENCE  # how many calls must succeed before the budget doubles
        self._successful_calls = 0
        self._was_just_raised = False

    def shrink(self, tokens: int) -> None:
        if self._was_just_raised:  # the shortage is lasting, so try less often
            self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
        self.tokens = tokens
        self._successful_calls = 0
        self._was_just_raised = False

    def finish_call(self) -> None:
        self._successful_calls += 1
        if self._successful_calls <= self._patience:
            return
        self._successful_calls = 0
        self._was_just_raised = self.tokens < self._usual
        if self._was_just_raised:
            self.tokens = min(2 * self.tokens, self._usual)
        else:
            self._patience = _FIRST_PATIENCE
