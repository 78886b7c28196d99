import numpy as np
import pytest

from mindspeed_reward.sample import Sample
from mindspeed_reward.tokens.encoding import Encoder, EncodingError, load_tokenizer
from tests.engine.samples import EXCHANGES, ids, text
from tests.tiny_models import BOS, CHAT_TEMPLATE, EOS, chat_tokens, tiny_tokenizer

NO_BOS_TEMPLATE = CHAT_TEMPLATE.replace("{{ bos_token }}", "")
TEMPLATED = "<turn>user\nHi<eos><turn>assistant\nYo<eos>"


def encode(samples, tokenizer=None, max_length=2048, truncate=False, **options):
    return Encoder(tokenizer, 288, max_length, truncate=truncate, **options).encode(samples)


def plain(string):
    return tiny_tokenizer()(string, add_special_tokens=False)["input_ids"]


def test_text_is_encoded_as_a_model_card_does_with_one_bos(tiny):
    rows = encode([text(*exchange) for exchange in EXCHANGES], load_tokenizer(tiny()))
    assert [row.tokens.tolist() for row in rows] == [chat_tokens(tiny(), *exchange) for exchange in EXCHANGES]
    assert all(row.tokens.tolist().count(BOS) == 1 for row in rows)


def test_ids_are_taken_as_given_and_before_any_text():
    [row] = encode([ids([7, 0], np.array([0, 9]), prompt="a", response="b", templated="c")], tiny_tokenizer())
    assert (row.tokens.tolist(), row.response_start, row.tokens.dtype) == ([7, 0, 0, 9], 2, np.int32)


@pytest.mark.parametrize("given", ["", "<bos>", "<bos><bos>"])
def test_templated_text_gets_exactly_the_templates_bos(given):
    [row] = encode([Sample(0, templated=given + TEMPLATED, prompt="x", response="y")], tiny_tokenizer())
    assert row.tokens.tolist() == [BOS, *plain(TEMPLATED)]


def test_no_bos_is_added_where_the_template_writes_none():
    rows = encode([Sample(0, templated=TEMPLATED), text("Hi", "Yo")], tiny_tokenizer(chat_template=NO_BOS_TEMPLATE))
    assert [row.tokens.tolist() for row in rows] == [plain(TEMPLATED)] * 2


def test_without_a_template_text_is_joined_with_one_bos_and_one_warning(caplog):
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]
    samples = [text("Sky:", " blue"), text("<bos>Sky:", " blue"), text(turns, "A")]
    rows = encode(samples, tiny_tokenizer(chat_template=None))
    expected = ["Sky: blue", "Sky: blue", "System: S\n\nUser: U\n\nA"]
    assert [row.tokens.tolist() for row in rows] == [[BOS, *plain(string)] for string in expected]
    assert caplog.text.count("no chat template") == 1


def test_an_encoder_reads_a_pair_and_keeps_its_first_token_when_cut():
    tokenizer = tiny_tokenizer(encoder=True)
    [row] = encode([text("abc", "de")], tokenizer)
    assert (row.tokens.tolist(), row.response_start) == ([BOS, *plain("abc"), EOS, *plain("de"), EOS], 5)
    [row] = encode([text("abc", "de")], tokenizer, max_length=6, truncate=True)
    assert (row.tokens.tolist(), row.response_start) == ([BOS, *plain("c"), EOS, *plain("de"), EOS], 3)


def test_an_overlong_row_fails_or_keeps_its_ending():
    samples = [ids([4, 5, 6], [7, 8]), ids([4], [5, 6])]
    long, fitting = encode(samples, max_length=3)
    assert "5 tokens is longer than the limit of 3" in str(long)
    assert fitting.dropped == 0
    long, _ = encode(samples, max_length=3, truncate=True)
    assert (long.tokens.tolist(), long.response_start, long.dropped) == ([6, 7, 8], 1, 2)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (ids([4], [288]), "token id 288 at position 1 is outside"),
        (ids([-1], [4]), "token id -1 at position 0"),
        (ids([4], [2**32 + 5]), "outside the model's vocabulary"),
        (ids([4], [2**70]), "whole numbers"),
        (ids([4], [5.5]), "whole numbers"),
        (ids([], []), "no tokens"),
        (text("a", None), "no response"),
        (text("a", "half a character \ud83d"), "refused this row"),
        (text([{"role": "system", "content": "s"}], "b"), "no system turns"),
        (text([{"role": "user", "content": [{"type": "image"}]}], "b"), "not text"),
    ],
)
def test_a_bad_row_fails_alone(bad, cause):
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('no system turns') }}{% endif %}" + CHAT_TEMPLATE
    before, failure, after = encode([text("Hi", "Yo"), bad, ids([4], [5])], tiny_tokenizer(chat_template=strict))
    assert isinstance(failure, EncodingError)
    assert cause in str(failure)
    assert (before.tokens.tolist(), after.tokens.tolist()) == ([BOS, *plain(TEMPLATED)], [4, 5])


def test_content_in_parts_is_its_text():
    parts = [{"role": "user", "content": [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]}]
    assert encode([text(parts, "Yo")], tiny_tokenizer())[0].tokens.tolist() == [BOS, *plain(TEMPLATED)]


@pytest.mark.parametrize(
    "sample",
    [
        text("Hi", "Yo"),
        Sample(0, templated=TEMPLATED, prompt=TEMPLATED.removesuffix("Yo<eos>")),
        Sample(0, templated=TEMPLATED, response="Yo"),
    ],
)
def test_a_response_starts_after_the_generation_prompt(sample):
    [row] = encode([sample], tiny_tokenizer(), find_responses=True)
    assert row.tokens[row.response_start :].tolist() == plain("Yo<eos>")


def test_a_response_that_cannot_be_found_fails():
    (row,) = encode([Sample(0, templated=TEMPLATED)], tiny_tokenizer(), find_responses=True)
    assert "does not show where the response begins" in str(row)
