import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from mindspeed_reward.tokens.turn_cuts import TurnCuts
from tests.tiny_models import tiny_tokenizer

PIECES = ["<t>", "<e>", "<t>a", "a<", "<", "t>", "a", "b", " ", "\n"]


def tokenizer_with(added, spaces):
    """As SentencePiece models are converted: a space is put before the first part, or before each."""
    vocabulary = {token: number for number, token in enumerate([*"<>teab \n▁", "▁a", "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")]))
    if spaces == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=spaces)
    backend.add_tokens(added)
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template="<t> <e>")


rarely = st.sampled_from([False, False, False, True])
added_tokens = st.builds(
    AddedToken, st.sampled_from(PIECES[:6]), lstrip=rarely, rstrip=rarely, single_word=rarely, normalized=rarely
)


@settings(max_examples=150)
@given(
    st.lists(added_tokens, min_size=1, max_size=3, unique_by=lambda token: token.content),
    st.sampled_from(["first", "always", "normalizer"]),
    st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), min_size=5, max_size=5),
)
def test_the_parts_tokens_are_the_text_s(added, spaces, texts):
    tokenizer = tokenizer_with(added, spaces)
    cuts = TurnCuts(tokenizer)
    for text in texts:
        parts = tokenizer(cuts.split(text), add_special_tokens=False)["input_ids"]
        assert [token for part in parts for token in part] == tokenizer(text, add_special_tokens=False)["input_ids"]


def test_a_conversation_is_cut_at_its_turns():
    parts = TurnCuts(tiny_tokenizer()).split("<turn>user\nHi<eos><turn>assistant\nYo<eos>")
    assert parts == ["", "<turn>user\nHi", "<eos>", "<turn>assistant\nYo", "<eos>"]


class OwnWay(PreTrainedTokenizerFast):
    def __call__(self, text, **options):
        return super().__call__(text.strip(), **options)


@pytest.mark.parametrize(("kind", "options"), [(OwnWay, {}), (PreTrainedTokenizerFast, {"split_special_tokens": True})])
def test_a_tokenizer_that_may_read_a_text_some_other_way_gets_it_whole(kind, options):
    backend = tokenizer_with([AddedToken("<t>", normalized=False)], "first").backend_tokenizer
    assert TurnCuts(kind(tokenizer_object=backend, chat_template="<t>", **options)).split("a<t>b") == ["a<t>b"]
