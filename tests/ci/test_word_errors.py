import pytest

from ci.compare.word_errors import word_errors


@pytest.mark.parametrize(
    ("heard", "wrong"),
    [("the FERRY leaves early", 0), ("The fairy leaves.", 2), ("Oh, the ferry leaves so early!", 2), ("", 4)],
)
def test_words_that_are_replaced_added_or_dropped_count(heard, wrong):
    assert word_errors("The ferry leaves, early.", heard) == (wrong, 4)
