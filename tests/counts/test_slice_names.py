from hypothesis import given
from hypothesis import strategies as st

from monitor.counts.slice_names import POOLED_SLICE, decode_slice_name, encode_slice_name

FRAGMENTS = st.sampled_from(["\\", "(null)", "(other)", "(bytes:", "%FF", "a", ")", "\n", "\0"])
TEXT = st.lists(FRAGMENTS, max_size=4).map("".join) | st.text()


@given(st.none() | TEXT | st.binary().map(lambda data: b"\xff" + data))
def test_a_name_identifies_its_value_and_is_never_that_of_the_pool(value):
    name = encode_slice_name(value)
    assert decode_slice_name(name) == value
    assert name != POOLED_SLICE
    assert name.encode().decode() == name


@given(TEXT)
def test_undecoded_text_has_the_name_of_the_text(text):
    assert encode_slice_name(text.encode()) == encode_slice_name(text)


@given(st.text(st.characters(exclude_characters="(", codec="utf-8")))
def test_ordinary_text_is_its_own_name(text):
    assert encode_slice_name(text) == text
