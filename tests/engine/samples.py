import asyncio

from mindspeed_reward.runtime.loop import run_together
from mindspeed_reward.sample import Sample

WAIT = 60
# A group, an empty response, the end token inside a conversation, and lengths far apart.
EXCHANGES = [
    ("What is 2 + 2?", "4"),
    ("What is 2 + 2?", "It is four, as any table of sums will tell you."),
    ("What is 2 + 2?", ""),
    ("你好", "Hello <eos> again"),
    (
        [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Hello."},
            {"role": "user", "content": "Name a colour."},
        ],
        [{"role": "assistant", "content": "Green."}],
    ),
]


def text(prompt, response, **fields):
    return Sample(0, prompt=prompt, response=response, **fields)


def ids(prompt_ids, response_ids, **fields):
    return Sample(0, prompt_ids=prompt_ids, response_ids=response_ids, **fields)


def scores_of(scorer, samples):
    return asyncio.run(run_together(map(scorer.score, samples)))


def values_of(scorer, samples):
    scores = scores_of(scorer, samples)
    assert [score.error for score in scores] == [None] * len(scores)
    return [score.value for score in scores]
