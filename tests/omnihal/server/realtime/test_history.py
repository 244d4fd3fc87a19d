import pytest

pytest.importorskip("fastapi")

from omnihal.server.realtime import history
from omnihal.server.realtime.history import Entry, History, Voiced, as_messages
from omnihal.server.realtime.input_buffer import InputBuffer


def test_what_was_heard_ends_at_a_whole_word_by_the_pace_of_its_part():
    voiced = Voiced("One two three four. Five six seven eight nine ten.")
    voiced.note(4, len("One two three four."))
    voiced.note(1, len("One two three four."))  # The second part has not ended, so its pace is a guess.
    assert [voiced.heard_in(seconds) for seconds in (0, 1, 2, 4, 99)] == [
        *("", "One", "One two", "One two three four.", "One two three four. Five six"),
    ]


def test_chinese_is_cut_between_any_two_characters():
    voiced = Voiced("今天天气很好。")
    voiced.note(1.4, 7)
    assert voiced.heard_in(0.7) == "今天天"


def test_the_oldest_items_go_and_a_system_message_stays(monkeypatch):
    monkeypatch.setattr(history, "MAX_CHARACTERS", 10)
    kept = History()
    for id, role in enumerate(["system", "user", "assistant", "user"]):
        kept.add(Entry(str(id), role, "input_text", "abcd"))
    assert ([entry.id for entry in kept.entries], kept.size) == (["0", "3"], 8)


def test_a_call_joins_the_words_before_it():
    entries = [
        Entry("1", "assistant", "output_audio", "One moment."),
        Entry("2", "assistant", "function_call", "{}", call_id="c", name="look"),
        Entry("3", "tool", "function_call_output", "sunny", call_id="c"),
    ]
    call = {"id": "c", "name": "look", "arguments": "{}"}
    assert as_messages("", entries) == [
        {"role": "assistant", "content": "One moment.", "tool_calls": [call]},
        {"role": "tool", "content": "sunny", "tool_call_id": "c"},
    ]


def test_the_buffer_keeps_samples_whole_however_they_are_cut():
    buffer, data, read = InputBuffer(1000), bytes(range(40)), b""
    for at in range(0, 40, 3):
        buffer.add(data[at : at + 3])
        read += buffer.read_new()
        buffer.drop_until(buffer.end_ms - 5)
    assert (read, buffer.start_ms, buffer.until(17)) == (data, 15, data[30:34])
