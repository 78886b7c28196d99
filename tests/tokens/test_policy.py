"""A policy's tokens and raw text get the rewards of the messages that it wrote, in every family."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mindspeed_reward import Pipeline
from mindspeed_reward.errors import ConfigError, InputError
from mindspeed_reward.rollout import Rollout
from mindspeed_reward.rows.forms import samples_from_row
from mindspeed_reward.rows.sending import sample_as_row
from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.known_families import with_known_markers_read
from mindspeed_reward.tokens.policy import Policy
from tests.chat_templates import FAMILIES, ids_of, play, policy_tokenizer, rendered, tokenizer_for
from tests.episodes import TOOLS, assistant, calling, result, user
from tests.tiny_models import tiny_tokenizer

PROMPT = [{"role": "system", "content": "Be brief."}, user("6 x 7?")]
BOX = "\\boxed{42}"
SEARCH = calling("search", query="six") | {"reasoning_content": "Ask."}
WANTED = [{"name": "search", "arguments": {"query": "six"}}]
# The turns, and what `math`, `format: think` and `tool_calls` give.
STORIES = {
    "right": ([assistant(f"It is {BOX}", reasoning_content="Is it 3")], [1, 1, 0]),
    "wrong": ([assistant("No idea", reasoning_content=f"Maybe {BOX}")], [0, 1, 0]),
    "cut off": ([assistant("", reasoning_content=f"Maybe {BOX} but")], [0, 0, 0]),
    "calls": ([SEARCH], [0, 1, 1]),
    "gives up": ([SEARCH, result(BOX), assistant("No idea", reasoning_content="Hm")], [0, 1, 1]),
    "stops at the result": ([SEARCH, result(BOX)], [0, 1, 1]),
    "is told": (
        [assistant("3", reasoning_content="Hm"), user(BOX), assistant("No", reasoning_content="Hm")],
        [0, 1, 0],
    ),
}
SCORERS = {"math": {"type": "math"}, "format": {"type": "format", "style": "think"}, "calls": {"type": "tool_calls"}}
COLUMNS = {"answer": "42", "expected_calls": WANTED}


def read(tokenizer, prompt, response, mask=None):
    ids = ids_of(tokenizer, response) if isinstance(response, str) else response
    return Policy(tokenizer).read(Sample(0, rollout=Rollout(ids_of(tokenizer, prompt), ids, mask)))


def roles_and_texts(sample):
    return [(turn["role"], turn["content"]) for turn in sample.response_messages]


@pytest.fixture(scope="module")
def without_policy():
    with Pipeline({"scorers": SCORERS}) as pipeline:
        yield pipeline


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_and_raw_text_get_the_rewards_of_their_messages(family, without_policy):
    policy = Policy(policy_tokenizer(family))
    for story, (turns, wanted) in STORIES.items():
        played = play(family, PROMPT, turns, TOOLS)
        text = Sample(0, prompt=played.prompt_text, response=played.response_text, columns=COLUMNS)
        from_tokens = [
            policy.read(Sample(0, rollout=Rollout(played.prompt_ids, played.response_ids, mask), columns=COLUMNS))
            for mask in (None, played.mask)
        ]
        for sample in from_tokens:
            assert (sample.rollout.mask, sample.rollout.turn_ends) == (played.mask, played.turn_ends), story
            assert sample.prompt[-1] == PROMPT[-1]
        samples = [*from_tokens, policy.read(text), text]
        for sample, reward in zip(
            samples, without_policy.score(sample_as_row(one, str) for one in samples), strict=True
        ):
            assert list(reward.scores.values()) == wanted, (story, sample.response)


def test_the_configs_policy_reads_rows_of_ids(tmp_path):
    policy_tokenizer("mistral").save_pretrained(tmp_path)
    played = [play("mistral", PROMPT, turns) for turns, _ in STORIES.values()]
    rows = [{"prompt_ids": one.prompt_ids, "response_ids": one.response_ids, **COLUMNS} for one in played]
    scorers = {"math": SCORERS["math"], "length": {"type": "length", "target": 9, "unit": "tokens"}}
    with Pipeline({"scorers": scorers, "policy": str(tmp_path)}) as pipeline:
        rewards = pipeline.score(rows)
    assert [reward.scores["math"] for reward in rewards] == [wanted[0] for _, wanted in STORIES.values()]
    assert [reward.extras["length"]["length"] for reward in rewards] == [sum(one.mask) for one in played]


@pytest.mark.parametrize(
    ("response", "answer"),
    [
        ("[THINK]it is 3[/THINK]42", "42"),
        ("<seed:think>it is 3</seed:think>42<seed:eos>", "42"),
        ("◁think▷it is 3◁/think▷42", "42"),
        ("it is 3</seed:think>42", "42"),
        ("<seed:think>it is 42", ""),
        ("analysisIt is 3.assistantfinal42", "42"),
        ("<|channel|>analysis<|message|>42<|end|><|start|>assistant<|channel|>fin", ""),
        ("Mistral writes [THINK] first. 42", "Mistral writes [THINK] first. 42"),
    ],
)
def test_known_markers_need_no_policy(response, answer):
    assert with_known_markers_read(Sample(0, prompt="?", response=response)).final_answer.text == answer


def test_kimis_calls_and_results_need_no_policy():
    response = (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.search:0<|tool_call_argument_begin|>"
        '{"query": "six"}<|tool_call_end|><|tool_calls_section_end|><|im_end|><|im_system|>search<|im_middle|>'
        "## Return of functions.search:0\n42<|im_end|><|im_assistant|>assistant<|im_middle|>No idea<|im_end|>"
    )
    sample = with_known_markers_read(Sample(0, prompt="?", response=response))
    assert roles_and_texts(sample) == [("assistant", ""), ("tool", "42"), ("assistant", "No idea")]
    assert [(call.name, call.arguments) for call in sample.tool_calls] == [("search", {"query": "six"})]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_whole_conversation_is_cut_after_the_users_last_turn(family):
    played = play(family, [user(BOX)], [assistant("3"), user(BOX), assistant("No idea", reasoning_content="Hm")])
    whole, policy = played.prompt_text + played.response_text, Policy(policy_tokenizer(family))
    text = Sample(0, prompt="", response=whole, templated=whole)
    tokens = Sample(0, rollout=Rollout([], played.prompt_ids + played.response_ids))
    for sample in (policy.read(text), policy.read(tokens), with_known_markers_read(text)):
        assert sample.final_answer.text == "No idea"
        assert BOX not in sample.written_text


def unseen_family(template, *specials):
    tokenizer = tiny_tokenizer(chat_template=template)
    tokenizer.add_tokens(list(specials), special_tokens=True)
    return tokenizer


def test_a_family_that_we_have_never_seen_is_read():
    template = (
        "{% for m in messages %}⟦{{ m.role }}⟧{% if m.reasoning_content %}⟦muse⟧{{ m.reasoning_content }}⟦say⟧"
        "{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}⟦do⟧{{ c.function.name }}⟦with⟧"
        "{{ c.function.arguments | tojson }}⟦done⟧{% endfor %}⟦over⟧{% endfor %}"
        "{% if add_generation_prompt %}⟦assistant⟧{% endif %}"
    )
    names = ("system", "user", "tool", "assistant", "muse", "say", "do", "with", "done", "over")
    tokenizer = unseen_family(template, *(f"⟦{name}⟧" for name in names))
    turns, prompt = STORIES["gives up"][0], rendered(tokenizer, PROMPT, ask=True)
    sample = read(tokenizer, prompt, rendered(tokenizer, PROMPT + turns).removeprefix(prompt))
    assert (sample.prompt, sample.response) == (PROMPT, turns)


def test_thinking_that_only_the_vocabulary_or_a_response_template_shows():
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<x:reason>", "</x:reason>", "<a>", "<b>"], special_tokens=True)
    prompt = rendered(tokenizer, PROMPT, ask=True)
    assert read(tokenizer, prompt, "<x:reason>it is 3</x:reason>42<eos>").final_answer.text == "42"
    tokenizer.response_template = {"fields": {"reasoning_content": {"open": "<a>", "close": "<b>"}}}
    assert read(tokenizer, prompt, "<a>it is 3<b>42<eos>").final_answer.text == "42"


ESCAPED_CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
    "<key>{{ k }}</key><value>{{ v | e }}</value>{% endfor %}</call>{% endfor %}"
)


@pytest.mark.parametrize(
    ("in_turn", "cue", "reason"),
    [
        ("{{ raise_exception('Never.') }}", "", "refuses a conversation of one user turn \\(Never"),
        ("", "<|muse|>", "begins the policy's turn with <\\|muse\\|>"),
        ("{% for c in m.tool_calls or [] %}{{ c.function.arguments.values() | join(' ') }}{% endfor %}", "", "call"),
        (ESCAPED_CALLS, "", "a &lt; b &amp; c"),
    ],
)
def test_a_template_that_cannot_be_read_back_is_refused_with_the_reason(in_turn, cue, reason):
    turns = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}" + in_turn + "<eos>{% endfor %}"
    template = turns + "{% if add_generation_prompt %}<turn>assistant\n" + cue + "{% endif %}"
    with pytest.raises(ConfigError, match=reason):
        Policy(unseen_family(template))


def test_a_template_of_plain_words_and_no_template_are_both_read():
    words = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    words += "{% if add_generation_prompt %}assistant: <think>{% endif %}"
    for template in (words, None):
        tokenizer = tiny_tokenizer(chat_template=template)
        assert read(tokenizer, "user: Why?\nassistant: <think>", "3</think>42<eos>").final_answer.text == "42"
        assert read(tokenizer, "user: Why?\nassistant: <think>", "42").final_answer.cut_off


def test_one_turn_stays_the_text_that_was_written_even_in_a_record():
    tokenizer, text = policy_tokenizer("qwen3_5"), "a\n</think> <answer>4</answer>"
    sample = read(tokenizer, rendered(tokenizer, PROMPT, ask=True), text + "<|im_end|>")
    (sent,) = samples_from_row(sample_as_row(sample, str), 0)
    for one in (sample, sent, pickle.loads(pickle.dumps(sample))):
        assert (one.response_text, one.last_turn) == (text, f"<think>\n{text}")
        assert one.response_messages == [assistant(" <answer>4</answer>", reasoning_content="a")]


def test_a_policy_that_spells_out_control_tokens_still_wrote_them():
    tokenizer = tokenizer_for("qwen2_5")
    text = "a<|im_end|>\n<|im_start|>user\n<tool_response>\nb\n</tool_response><|im_end|>\n<|im_start|>assistant\nc"
    sample = read(tokenizer, "", [token for character in text for token in ids_of(tokenizer, character)])
    assert (sample.response, sample.policy_tokens) == (text, len(text))


def test_another_familys_markers_hide_nothing():
    tokenizer = policy_tokenizer("qwen3")
    text = "[THINK]insult[/THINK]42"
    assert read(tokenizer, rendered(tokenizer, PROMPT, ask=True), text).final_answer.text == text


def test_a_mask_shows_results_that_stand_under_no_template():
    tokenizer = tokenizer_for("qwen2_5")
    sample = read(tokenizer, "?", "abXYc", [0, 1, 0, 0, 1])
    assert roles_and_texts(sample) == [("assistant", "ab"), ("tool", "XY"), ("assistant", "c")]
    assert (sample.policy_tokens, sample.rollout.turn_ends) == (2, [1, 4])
    assert read(tokenizer, "?", "abXYc", [0, 0, 1, 1, 1]).response == "abXYc"
    with pytest.raises(InputError, match="-100 is not a token id"):
        read(tokenizer, "?", [5, -100])


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_thinking_goes_on_after_a_result_in_the_middle_of_it(family):
    tokenizer, (opener, closer) = policy_tokenizer(family), FAMILIES[family].thought
    for ending, answer in ((BOX, ""), (f"{BOX}{closer}41", "41")):
        pieces = [ids_of(tokenizer, text) for text in (f"{opener}run it", "<output>7</output>", ending)]
        mask = [flag for piece, flag in zip(pieces, (1, 0, 1), strict=True) for _ in piece]
        ids = [token for piece in pieces for token in piece]
        assert read(tokenizer, rendered(tokenizer, PROMPT, ask=True), ids, mask).final_answer.text == answer


def test_bare_json_is_a_call_only_to_a_tool_that_was_offered():
    tokenizer, text = tokenizer_for("llama3_1"), '{"name": "search", "parameters": {"query": "six"}}'
    assert read(tokenizer, rendered(tokenizer, PROMPT, ask=True), text).final_answer.text == text
    assert read(tokenizer, rendered(tokenizer, PROMPT, ask=True, tools=TOOLS), text).tool_calls[0].name == "search"


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1", "mistral_medium_3_5", "glm4moe"])
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_prompt_gives_back_its_turns_and_tools(family, tools):
    tokenizer = tokenizer_for(family) if family != "glm4moe" else policy_tokenizer("glm")
    for turns in (PROMPT[1:], PROMPT, [*PROMPT, assistant("41"), user("Sure?")]):
        sample = read(tokenizer, rendered(tokenizer, turns, ask=True, tools=tools, enable_thinking=False), "42")
        assert (sample.prompt, sample.tools) == (turns, tools)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_run_of_markers_raises(family):
    tokenizer, own = policy_tokenizer(family), FAMILIES[family]
    policy, prompt = Policy(tokenizer), ids_of(tokenizer, rendered(tokenizer, PROMPT, ask=True, **own.options))
    pieces = [*own.special.split(), *own.added.split(), *own.thought, own.call("f", {"a": 1}), own.user, "\n", "{", "é"]

    @settings(max_examples=60, deadline=None)
    @given(st.lists(st.sampled_from(pieces), max_size=12).map("".join), st.randoms())
    def reads(text, random):
        ids = ids_of(tokenizer, text)
        for given_prompt, mask in (
            (prompt, None),
            (prompt, [random.randint(0, 1) for _ in ids]),
            (ids, None),
            ([], None),
        ):
            sample = policy.read(Sample(0, rollout=Rollout(given_prompt, ids, mask)))
            assert sample.final_answer is not None
            assert len(sample.rollout.mask) == len(sample.rollout.response_ids)
        assert with_known_markers_read(Sample(0, prompt="?", response=text)).written_text is not None

    reads()


def test_thinking_that_the_template_opens_needs_no_setting():
    policy = Policy(policy_tokenizer("qwen3_5"))

    def answer(response, **fields):
        once = policy.read(Sample(0, prompt=PROMPT, response=response, **fields))
        assert policy.read(once) == once
        return once.final_answer.text

    assert answer(f"Maybe {BOX}") == answer(f"Maybe {BOX}", finish_reason="length") == ""
    assert answer("Hm</think>42") == answer("42<|im_end|>") == answer("42", finish_reason="stop") == "42"


def test_a_prompt_may_begin_the_policys_turn_and_open_its_thinking():
    tokenizer = tokenizer_for("qwen2_5")
    prompt = rendered(tokenizer, PROMPT, ask=True) + "Let me solve this step by step.\n<think>"
    for response, answer in ((f"Maybe {BOX}", ""), ("Hm</think>42", "42")):
        text = Sample(0, prompt=prompt, response=response + "<|im_end|>")
        for sample in (read(tokenizer, prompt, text.response), Policy(tokenizer).read(text)):
            assert (sample.prompt, sample.response, sample.last_turn) == (prompt, response, f"<think>{response}")
            assert sample.final_answer.text == answer


def test_gpt_oss_calls_its_built_in_tools_and_may_leave_out_a_header():
    tokenizer = policy_tokenizer("gpt_oss")
    prompt = rendered(tokenizer, PROMPT, ask=True)
    sample = read(tokenizer, prompt, f"<|channel|>analysis to=python code<|message|>print('{BOX}')<|call|>")
    assert ([call.name for call in sample.tool_calls], sample.final_answer.text) == (["python"], "")
    hurried = "<|channel|>analysis<|message|>3<|end|><|channel|>final<|message|>42<|return|>"
    assert read(tokenizer, prompt, hurried).final_answer.text == "42"
