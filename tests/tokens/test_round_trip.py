"""Episodes are rendered under every chat template in TRL's package, and read back from their tokens."""

import random
import re
from functools import cache

import pytest

from mindspeed_reward.messages import calls_of
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.policy import Policy
from tests.chat_templates import FOLDER, ids_of
from tests.tiny_models import tiny_tokenizer

# TRL's `_training` templates repeat the others, with small changes.
TEMPLATES = [
    pytest.param(path.stem, marks=[pytest.mark.full] * bool(re.search(r"_training|_v\d+$", path.stem)))
    for path in sorted(FOLDER.glob("*.jinja"))
]
CONTROL = re.compile(r'<[|｜][\w▁"]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|</s>|\[/?[A-Z_]{4,}\]')
NOISE = ["a", "b c", "\n", "42", "é", "{x}", '"', "<b>", ", ", ": ", "\\boxed{7}"]
TYPES = {"text": "string", "count": "integer", "items": "array", "on": "boolean"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Does it.",
            "parameters": {
                "type": "object",
                "properties": {key: {"type": kind, "description": "It."} for key, kind in TYPES.items()},
                "required": [],
            },
        },
    }
    for name in ("find", "add_up")
]
QUESTION = {"role": "user", "content": "Why so?"}


@cache
def tokenizer_of(name):
    template = (FOLDER / f"{name}.jinja").read_text()
    tokenizer = tiny_tokenizer(chat_template=template)
    tokenizer.add_tokens(sorted(set(CONTROL.findall(template))), special_tokens=True)
    return tokenizer


def render(tokenizer, turns, **options):
    """The first form of message that the template takes, or nothing."""
    in_parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
    for form in (turns, in_parts):
        try:
            text = tokenizer.apply_chat_template(form, tokenize=False, enable_thinking=True, thinking=True, **options)
        except Exception:
            continue
        if QUESTION["content"] in text:
            return text
    return ""


class Writer:
    """Every text that it makes begins with a mark of its own, which shows whether a template has kept it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0

    def words(self):
        self.count += 1
        return f"w{self.count}w{''.join(self.random.choices(NOISE, k=self.random.randint(0, 4)))}z"

    def turn(self, calls=0):
        turn = {"role": "assistant", "content": "" if calls and self.random.random() < 0.5 else self.words()}
        if self.random.random() < 0.6:
            turn |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), self.words())
        if calls:
            turn["tool_calls"] = [self.call(number) for number in range(calls)]
        return turn

    def call(self, number):
        values = {"count": self.random.randint(-5, 500), "items": [1, 2], "on": True}
        arguments = dict(self.random.sample(sorted(values.items()), self.random.randint(0, 3)))
        function = {"name": ("find", "add_up")[number], "arguments": arguments | {"text": self.words()}}
        return {"type": "function", "id": f"call0000{number}", "function": function}

    def episode(self):
        turns = []
        for _ in range(self.random.randint(0, 2)):
            turns.append(turn := self.turn(calls := self.random.choice([0, 1, 1, 2])))
            for call in turn.get("tool_calls", ()):
                name = call["function"]["name"]
                turns.append({"role": "tool", "content": self.words(), "name": name, "tool_call_id": call["id"]})
            turns += [{"role": "user", "content": self.words()}] * (not calls)
        return [*turns, self.turn()]


def mark_of(words):
    return re.match(r"w\d+w|", words)[0]


def expressed(turns, text):
    """The episode as the template has kept it. None if it lost a message or a call, or changed their order."""
    # Two of DeepSeek's templates write some episodes wrongly: they leave out a marker that they write elsewhere.
    if text.count("calls▁begin") != text.count("calls▁end") or re.search("<think>(?s:(?!</think>).)*<｜end", text):
        return None
    kept, marks = [], []
    for turn in turns:
        calls = [(call.name, call.arguments) for call in calls_of(turn)]
        thought = turn.get("reasoning_content", "")
        thought = thought if mark_of(thought) in text else ""
        kept.append((turn["role"], thought, turn["content"], calls))
        marks += [mark_of(words) for words in (thought, turn["content"], *(own["text"] for _, own in calls)) if words]
    return kept if re.findall(r"w\d+w", text) == marks else None


def read(policy, prompt_ids, ids):
    return policy.read(Sample(0, rollout=Rollout(prompt_ids, ids), tools=TOOLS))


def summary(sample):
    return [
        (
            turn["role"],
            turn.get("reasoning_content", "").strip(),
            turn["content"].strip(),
            [(call.name, call.arguments) for call in calls_of(turn)],
        )
        for turn in sample.response_messages
        if turn != {"role": "assistant", "content": ""}
    ]


def split(tokenizer, text):
    """The prompt is as much of the generation prompt as the whole conversation begins with."""
    asked, ids = ids_of(tokenizer, render(tokenizer, [QUESTION], add_generation_prompt=True)), ids_of(tokenizer, text)
    shared = next((at for at, (one, other) in enumerate(zip(asked, ids, strict=False)) if one != other), len(asked))
    while re.search(r"<[^>]*\Z", tokenizer.decode(ids[:shared])):
        shared -= 1
    return ids[:shared], ids[shared:]


@pytest.mark.parametrize("name", TEMPLATES)
def test_parsing_is_the_inverse_of_rendering(name):
    tokenizer, tried = tokenizer_of(name), 0
    policy = Policy(tokenizer)
    for seed in range(20):
        writer = Writer(f"{name} {seed}")
        turns = writer.episode()
        text = render(tokenizer, [QUESTION, *turns])
        if not (wanted := expressed(turns, text)):
            continue
        tried += 1
        prompt_ids, ids = split(tokenizer, text)
        sample = read(policy, prompt_ids, ids)
        assert summary(sample) == wanted, text
        assert sample.prompt[-1] == QUESTION

        own = {mark for turn in turns if turn["role"] == "assistant" for mark in re.findall(r"w\d+w", str(turn))}
        thoughts = {mark_of(turn.get("reasoning_content", "")) for turn in turns}
        for length in (len(ids), *writer.random.sample(range(1, len(ids)), 4)):
            cut = read(policy, prompt_ids, ids[:length])
            shown = set(re.findall(r"w\d+w", tokenizer.decode(ids[:length])))
            masked = tokenizer.decode([token for token, flag in zip(ids, cut.rollout.mask, strict=False) if flag])
            assert set(re.findall(r"w\d+w", masked)) == shown & own, (text, length)
            assert set(re.findall(r"w\d+w", cut.written_text)) == shown & own, (text, length)
            assert not thoughts & set(re.findall(r"w\d+w", cut.final_answer.text)), (text, length)
            assert len(cut.rollout.turn_ends) == len(cut.policy_turns)
    assert tried >= 2
