"""Where long text is cut, and when its pieces are passed on."""

import cProfile
import itertools
import random
import tracemalloc

import pytest

from omnihal.speech.parts import LONGEST, SHORTEST, Span, spans

LEAD = "word " * (SHORTEST // 5)
"""Whatever follows it is past the shortest length."""


def parts(pieces):
    done, current = [], ""
    for span in spans([pieces] if isinstance(pieces, str) else pieces):
        current += span.text
        if span.ends_part:
            done.append(current)
            current = ""
    assert not current
    return done


@pytest.mark.parametrize(
    "marked",
    [
        "It rains. |We stay.",
        "Really?! |Yes.",
        "Well... |Then go.",
        "Well… and then . . . |Nothing.",
        'He said "go." |She went.',
        '"Why?" she asked (twice.) |"Because."',
        "It was John's. |We knew.",
        "Dr. J. R. Smith paid 3.14 at example.com/a?B=1 in the U.S. Army, e.g. No. 5 in 1999. |Then he left.",
        "A heading\n\n|the text",
        "他说：“好。”|然后走了。",
        "他走了。|“你好”",
        "真的吗？！|是的。",
        "价格是３．１４元!|好。",
        "等等……|好。",
        "「行こう。」と言った。|『はい』",
        '"가자!" 하고 말했다. |네.',
        "네. |알겠습니다.",
        "Am 3. Mai kam z. B. Hr. Meier bzw. Ludwig XIV. zu uns. |Gut.",
        "Er rief: „Komm!“ |Sie kam.",
        "Er rief: »Komm!« |Sie kam.",
        "Er ging. |»Komm!«",
        "M. Dupont dit : « Viens ! » |Elle vint.",
        "« Viens ! » dit Mme. Roy. |« Non. »",
        "Это т. е. А. С. Пушкин на ул. Мира. |Да.",
        "— Привет! — сказал он. |— Да.",
        "A Sra. Silva mora na Av. Paulista. |É longe.",
        "—¿Viene Ud. Pérez? —preguntó. |¡Sí!",
        "Il Sig. Rossi e il Dott. Bianchi sono qui. |Bene.",
    ],
)
def test_a_part_ends_at_the_first_true_sentence_end(marked):
    first, second = (LEAD + marked).split("|")
    assert parts(first + second) == parts(iter(first + second)) == [first.rstrip(), second]


def test_short_text_is_one_part_and_the_first_cut_is_at_the_shortest_length():
    short = ("Go on. " * SHORTEST)[:SHORTEST]
    assert parts(f"\n{short}\n\n") == [short]
    assert parts("a" * (SHORTEST - 2) + ". Go") == ["a" * (SHORTEST - 2) + ". Go"]
    assert parts("a" * (SHORTEST - 1) + ". Go") == ["a" * (SHORTEST - 1) + ".", "Go"]


@pytest.mark.parametrize("marks", ["* * *", "* " * 8 + "*", "-" * 72])
def test_last_marks_do_not_become_a_part_with_nothing_to_say(marks):
    text = f"{LEAD}The end.\n\n{marks}"
    assert parts(f"{text}\n") == parts(iter(text)) == [text]


@pytest.mark.parametrize(
    ("text", "length"),
    [
        (LEAD + "one, two; " + "word " * 99, SHORTEST + 9),
        (LEAD + "no capitals. one, two " + "word " * 99, SHORTEST + 12),
        ("字" * 400 + "，" + "字" * 400, 401),
        ("word " * 200, LONGEST - 1),
        ("word " * 119 + "Dr. Watson", LONGEST - 6),
        ("字" * 700, LONGEST),
        ("a" + "e\u0301" * 400, LONGEST - 1),
        ("a" * 597 + "👩🏽\u200d🚀" * 9, 597),
        ("a" + "🇩🇪" * 400, LONGEST - 1),
        ("a" + "\u1112\u1161\u11ab" * 300, LONGEST - 2),
        ("a" + "\u0301" * 700, LONGEST),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_a_run_on_sentence_is_cut_at_the_best_place_in_reach(text, length):
    assert parts(text)[0] == parts(iter(text))[0] == text[:length]


@pytest.mark.parametrize("pieces", [[], [""], ["\ufeff", " \r", "\n\u3000"]])
def test_blank_input_gives_no_span(pieces):
    assert list(spans(pieces)) == []


def test_a_messy_file_gives_the_parts_of_the_clean_one():
    clean = "A line that is\nwrapped. Another one\n\n" * 40
    for line_end in ("\r\n", "\r"):
        messy = "\ufeff" + ("\n" * 400 + clean.replace("wrap", "wr\ufeffap")).replace("\n", line_end)
        assert parts(messy) == parts(iter(messy)) == parts(clean)


def test_text_is_passed_on_before_the_next_piece_is_asked_for():
    log = []

    def pieces():
        for piece in ("Hel", "lo ", LEAD + "ends.", " ", "Next", "\n"):
            log.append(piece)
            yield piece

    for span in spans(pieces()):
        log.append(span)
    assert log == [
        *("Hel", Span("Hel", False, False, 3)),
        *("lo ", Span("lo", False, False, 5)),
        *(LEAD + "ends.", Span(" " + LEAD.rstrip(), False, False, 305)),
        *(" ", "Next", Span(" ends.", True, False, 311), Span("Next", False, False, 316)),
        *("\n", Span("", True, True, 317)),
    ]


def test_parts_depend_on_the_text_alone_and_lose_nothing():
    rng = random.Random(0)
    atoms = [*'.!?…。，,;"”“«»」—と字aB3 \n\r\ufeff\u00a0\u0301\u200d🇩', " » ", ". ", "Dr", "\r\n", "word "]
    atoms += [" " * 290, " " * 700, "x" * 280]
    for _ in range(200):
        chosen = rng.sample(atoms, rng.randint(2, 12))
        text = "".join(rng.choices(chosen, [len(atom) ** -0.7 for atom in chosen], k=900))[:2000]
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.choice([3, 60, 2000])))
        pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
        whole, given = parts(text), list(spans(pieces))
        assert parts(pieces) == whole
        assert "".join("".join(whole).split()) == "".join(text.replace("\ufeff", "").split())
        assert all(part == part.strip() and 0 < len(part) <= LONGEST for part in whole)
        assert [span.ends_text for span in given] == [span is given[-1] for span in given]
        counts = [span.characters for span in given]
        assert counts == sorted(counts)
        assert not given or counts[-1] == len(text)


@pytest.mark.parametrize("unit", ["Go on. ", "word ", "字", " "])
def test_memory_does_not_grow_with_one_large_piece(unit):
    text = "A" + unit * (40_000 // len(unit)) + "B"
    list(spans([text[:2000]]))  # Compiles the patterns, which is no growth.
    tracemalloc.start()
    try:
        assert sum(span.ends_text for span in spans([text])) == 1
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()


def test_a_large_piece_is_read_lazily_and_no_gap_is_judged_again_for_each_piece():
    assert next(spans(["Go on. " * 1_500_000])).characters == 300
    with cProfile.Profile() as profile:
        parts(iter("word " * 1000))
    assert sum(entry.callcount for entry in profile.getstats()) < 20 * 5000  # Calls for each character.
