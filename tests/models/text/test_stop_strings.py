"""Replies that have no whitespace around them."""

from hypothesis import given
from hypothesis import strategies as st

from omnihal.models.text.stop_strings import StrippingStopStrings

PIECES = st.lists(st.text("ab \n\u3000", max_size=3), min_size=1, max_size=8)


@given(PIECES, st.sampled_from([(), ("\n",), ("b",), (" a",), ("a ",), ("\n\n",)]))
def test_any_cut_gives_the_stripped_text_before_the_stop(pieces, stops):
    ending, text = StrippingStopStrings(stops), ""
    for at, piece in enumerate(pieces, 1):
        text += ending.add(piece, at == len(pieces))
        if ending.matched:
            break
    whole = "".join(pieces).lstrip()
    assert text == (whole.split(stops[0])[0] if stops else whole).rstrip()


def test_only_whitespace_is_held_back():
    ending = StrippingStopStrings(())
    assert [ending.add(piece, False) for piece in ("\n", " a ", "\n", "b")] == ["", "a", "", " \nb"]
