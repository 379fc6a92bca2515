"""An answer's text, from tokenizers whose tokens do not each stand for a piece of it."""

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers

from onnxd.runtime.answer_text import AnswerText, completes_stop


@pytest.fixture(scope="module")
def tokenizer():
    """As Llama 2's: a space belongs to the next word, and unknown characters are spelt in bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + list("▁abcdefghijklmnopqrstuvwxyz.'")
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    made = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    made.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    made.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    made.add_special_tokens(["<turn>"])
    return made


def pieces(tokenizer, answer, prompt="", stops=(), cleans_spaces=False):
    text = AnswerText(tokenizer, cleans_spaces, stops, tokenizer.encode(prompt).ids)
    return list(text.pieces(tokenizer.encode(answer).ids))


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [("great 😀\n", "\nyes"), ("東京", "に行く"), ("it is", " so"), ("a", "  b")],
)
def test_an_answer_joins_its_prompt_with_nothing_lost(tokenizer, prompt, answer):
    assert "".join(pieces(tokenizer, answer, prompt)) == answer


def test_a_character_is_not_sent_while_a_later_byte_may_spoil_it(tokenizer):
    ids = [*tokenizer.encode("a東").ids, 0xE4, *tokenizer.encode("b").ids]
    assert "".join(AnswerText(tokenizer, False).pieces(ids)) == tokenizer.decode(ids)
    assert "東" not in tokenizer.decode(ids)


@pytest.mark.parametrize("stop", ["<turn>", ".<turn>user", "user"])
def test_a_stop_may_name_a_special_token(tokenizer, stop):
    found = "".join(pieces(tokenizer, "yes.<turn>user no", stops=[stop]))
    assert found == ("yes" if stop.startswith(".") else "yes.")


def test_the_start_of_a_stop_is_sent_once_it_turns_out_to_be_none(tokenizer):
    assert pieces(tokenizer, "abxabc", stops=["abc"]) == ["abx"]


def test_spaces_are_closed_up_in_a_stream_too(tokenizer):
    streamed = pieces(tokenizer, "he left . it is n't so", cleans_spaces=True)
    assert "".join(streamed) == "he left. it isn't so" and len(streamed) > 5


def test_a_models_stop_string_counts_only_where_it_ends(tokenizer):
    ids = tokenizer.encode("a 東<turn>b").ids
    ends = [completes_stop(tokenizer, ["東<turn>"], ids[:length]) for length in range(1, 8)]
    assert ends == [False] * 5 + [True, False]


@pytest.mark.parametrize("before", ["of 東京", "東京都と大阪", "a 😀é"])
def test_a_stop_string_is_found_once_in_a_run_of_bytes(tokenizer, before):
    ids = tokenizer.encode(f"{before}\n東京").ids
    ends = [n for n in range(1, len(ids) + 1) if completes_stop(tokenizer, ["\n"], ids[:n])]
    assert ends == [len(tokenizer.encode(f"{before}\n"))]
