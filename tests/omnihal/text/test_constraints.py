"""`json_schema` and `regex` through llguidance, on a small model with a real tokenizer."""

import http.server
import json
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import omnihal
from omnihal.cli import run
from omnihal.models.text.constraints import DEEPEST_REFERENCES, MOST_PROPERTIES, read_grammar
from omnihal.runtime import confined
from omnihal.runtime.stages.autoregressive.grammars import Matcher
from tests.engines import drive

pytest.importorskip("llguidance")
pytestmark = pytest.mark.heavy

REGEX = r"(é|你|🙂){2}/\d{3} [a-z]{2,9}"
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"type": "integer", "minimum": 10, "maximum": 99}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}
SCHEMA_TEXT = r'\{"ok": (true|false), "n": [1-9][0-9]\}'


def mixed_requests(driver):
    asked = [{"max_tokens": 20, "ignore_eos": True}, {"regex": REGEX}, {"json_schema": SCHEMA, "logprobs": 0}]
    return [driver.request([n] * 14, temperature=1, seed=n, **options) for n, options in enumerate(asked)]


def tokens(outputs):
    return [output.ids[:, 0].tolist() for output in outputs]


@pytest.fixture(scope="module")
def alone(small_checkpoint):
    plain = {"overlap": False, "kernels": "reference"}
    with drive(small_checkpoint, {"device": "cpu"}, random_weights=True, **plain) as driver:
        replies = tokens(driver.run(request)[0] for request in mixed_requests(driver))
        texts = [driver.processor.detokenizer().add(ids, last=True) for ids in replies]
    assert re.fullmatch(REGEX, texts[1], re.ASCII) and re.fullmatch(SCHEMA_TEXT, texts[2])
    return replies


@pytest.fixture(scope="module")
def model(small_checkpoint):
    with omnihal.load(small_checkpoint, device="cpu", random_weights=True) as model:
        yield model


def test_constrained_and_free_requests_give_in_one_batch_what_they_give_alone(
    target, small_checkpoint, alone
):
    with drive(small_checkpoint, target, random_weights=True) as driver:
        requests, engine = mixed_requests(driver), driver.engine
        for id, request in enumerate(requests):
            engine.submit(id, request)
        stage = engine.loop.stages.generator
        scheduler = stage.scheduler
        while stage.awaiting_grammar:
            assert stage.collect_grammars(patience=1) == []
        while len(scheduler.running) < 3 or not all(len(g.outputs) > 3 for g in scheduler.running):
            assert engine.step() == []
        assert engine.settle() == []
        for sequence in scheduler.running[1:]:
            scheduler.preempt(sequence)
        replies = driver.drain()
        assert tokens(replies[id] for id in range(3)) == alone
        driver.assert_idle()


def test_any_of_the_stop_ids_ends_a_reply_and_none_comes_early(small_checkpoint):
    with drive(small_checkpoint, {"device": "cpu"}, random_weights=True) as driver:
        requests = [driver.request([1], regex="[0-9]{3}", temperature=5, seed=seed) for seed in range(8)]
        (zero,) = driver.processor.encode("0", 9)
        stop_ids = requests[0].stop_ids | {zero}  # One that is text, and that the pattern would take.
        replies = tokens(driver.run(*(replace(r, stop_ids=stop_ids) for r in requests * 2)))
    assert {ids[-1] for ids in replies} == stop_ids and len(stop_ids) == 3
    assert {len(ids) for ids in replies} == {4}


def test_a_model_with_no_stop_id_ends_where_its_text_is_complete():
    with omnihal.load("tiny-text", device="cpu", random_weights=True) as model:
        reply = model.generate("Hi", json_schema=SCHEMA)
        assert re.fullmatch(SCHEMA_TEXT, reply.text) and reply.finish_reason == "stop"
        for regex in ("é", "aé"):  # This model has only ASCII.
            with pytest.raises(omnihal.Error, match="no text that the model can write"):
                model.generate("Hi", regex=regex)
        assert model.generate("Hi", regex="abc", max_tokens=2).finish_reason == "length"


def test_a_worker_process_streams_the_same_reply_in_whole_characters(small_checkpoint, alone):
    with omnihal.load(small_checkpoint, device="cpu", random_weights=True, worker="process") as model:
        chunks = list(model.stream_text([1] * 14, temperature=1, seed=1, regex=REGEX, logprobs=0))
    assert [entry.token_id for chunk in chunks for entry in chunk.logprobs] == alone[1]
    assert re.fullmatch(REGEX, "".join(chunk.text for chunk in chunks))


def test_a_schema_may_be_a_string_or_a_class_and_cannot_set_the_compilers_options():
    class Record:
        model_json_schema = staticmethod(lambda: SCHEMA)

    loose = SCHEMA | {"x-guidance": {"whitespace_flexible": True, "lenient": True}}
    assert len({read_grammar(given, None) for given in (SCHEMA, json.dumps(SCHEMA), Record, loose)}) == 1


def test_a_schema_is_found_inside_openais_wrappers():
    wrapper = {"name": "record", "description": "One.", "strict": True, "schema": SCHEMA}
    forms = (
        SCHEMA,
        wrapper,
        {"type": "json_schema", "json_schema": wrapper},
        {"type": "json_schema"} | wrapper,
    )
    assert len({read_grammar(given, None) for given in forms}) == 1


def test_others_go_on_while_a_large_schemas_mask_is_made_and_its_reply_is_the_same(
    small_checkpoint, alone, monkeypatch
):
    large = SCHEMA | {"examples": [dict.fromkeys(map(str, range(2000)), 0)]}
    may_go_on, advance = threading.Event(), Matcher.advance
    monkeypatch.setattr(Matcher, "advance", lambda self, id: may_go_on.wait(60) and advance(self, id))
    with omnihal.load(small_checkpoint, device="cpu", random_weights=True, dtype="float32") as model:
        options = {"json_schema": large, "temperature": 1, "seed": 2, "logprobs": 0}
        held, dropped = (model.stream_text([2] * 14, **options) for _ in range(2))
        with ThreadPoolExecutor() as pool:
            chunks, _ = pool.submit(list, held), pool.submit(list, dropped)
            while model.stats().running < 2:
                time.sleep(0.01)
            assert len(model.generate([7], max_tokens=8, ignore_eos=True).token_ids) == 8
            assert not chunks.done()
            dropped.close()
            may_go_on.set()
        assert [each.token_id for chunk in chunks.result() for each in chunk.logprobs] == alone[2]
        assert model.stats().free_pages == model.stats().total_pages


def test_an_object_may_have_as_many_optional_properties_as_the_limit_says(model):
    properties = {f"p{n}": {"const": 1} for n in range(MOST_PROPERTIES)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    reply = model.generate([7], json_schema=schema, max_tokens=2)
    assert reply.text.startswith(('{"', "{}"))


@pytest.mark.parametrize(
    ("bounds", "allowed"),
    [
        ({"minimum": 2**53 + 1, "maximum": 2**53 + 7}, range(2**53 + 1, 2**53 + 8)),
        ({"exclusiveMinimum": 2**54, "exclusiveMaximum": 2**54 + 12}, range(2**54 + 1, 2**54 + 12)),
    ],
)
def test_a_bound_that_float64_cannot_hold_is_never_crossed(model, bounds, allowed):
    schema = {"type": "integer", **bounds}
    for seed in range(8):
        assert int(model.generate([7], json_schema=schema, temperature=100, seed=seed).text) in allowed


def test_a_constraint_that_one_caller_has_sent_is_compiled_again_for_another(model, monkeypatch):
    model.stream_text([7], regex="secret", cache_salt="ann")
    monkeypatch.setattr(confined, "MOST_BYTES", 1)  # From here on, any compilation fails.
    model.stream_text([7], regex="secret", cache_salt="ann")
    with pytest.raises(omnihal.Error):
        model.stream_text([7], regex="secret", cache_salt="bob")


def nested(schema, levels):
    return nested({"type": "array", "items": schema}, levels - 1) if levels else schema


def chain(links, levels=0):
    definitions = {str(n): nested({"$ref": f"#/$defs/{n + 1}"}, levels) for n in range(links)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(links): {"type": "null"}}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regex": "(a"}, "^regex cannot be used: unclosed group$"),
        ({"regex": "(?=a)"}, "look-ahead"),
        ({"regex": r"[^\s\S]"}, "no text"),
        ({"regex": "a" * 32_769}, "1 to 32768 characters"),
        ({"regex": r"\?\w?(?:a|)" * 501}, "1002 groups and repetitions"),
        ({"json_schema": {"items": {"pattern": ".?" * 1001}}}, "at most 1000"),
        ({"json_schema": {"patternProperties": {".?" * 1001: {}}}}, "at most 1000"),
        ({"regex": re.compile("a")}, "must be a string"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": {"const": float("nan")}}, "not valid JSON"),
        ({"json_schema": {"const": "\ud800"}}, "not valid JSON"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": int}, "a class with model_json_schema"),
        ({"json_schema": {"const": 2**53 + 1}}, "make it a string"),
        ({"json_schema": {"items": {"enum": [1, -(2**70)]}}}, "make it a string"),
        ({"json_schema": {"const": {"a": [2**53 + 1]}}}, "make it a string"),
        ({"json_schema": {"city": {"type": "string"}}}, "'city' and no keyword"),
        ({"json_schema": {"name": "f", "parameters": SCHEMA}}, "'name' and no keyword"),
        ({"json_schema": {"type": "word"}}, "^json_schema cannot be used: Invalid type: word$"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "Unsatisfiable"),
        ({"json_schema": {"description": "a" * 262_144}}, "at most 262144"),
        ({"json_schema": nested({}, 64)}, "more than 64 levels"),
        ({"json_schema": "[" * 100_000}, "more than 64 levels"),
        ({"json_schema": {"properties": {"a": {}}, "required": [*map(str, range(5000))]}}, "5001 properties"),
        ({"json_schema": {"patternProperties": {f"^{n}$": {} for n in range(101)}}}, "at most 100"),
        ({"json_schema": chain(1500)}, "definitions, too many"),
        ({"json_schema": chain(40, levels=60)}, "definitions, too many"),
        ({"json_schema": {}, "regex": "a"}, "not both"),
        ({"regex": "a", "ignore_eos": True}, "leave ignore_eos out"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_constraint_that_cannot_hold_is_refused_at_the_call(model, options, message):
    with pytest.raises(omnihal.InvalidRequest, match=message):
        model.stream_text([7], **options)


@pytest.mark.parametrize("levels", [0, 60])
def test_the_longest_chain_of_references_that_is_allowed_compiles(model, levels):
    schema = chain((DEEPEST_REFERENCES - 1) // (levels + 1), levels)
    assert model.generate([7], json_schema=schema, max_tokens=1).text in "[[null[]"


@pytest.mark.parametrize(
    ("limit", "most", "schema"),
    [
        ("MOST_SECONDS", 1, {"allOf": [{"type": "string", "pattern": f"a{n}"} for n in range(500)]}),
        ("MOST_BYTES", 2**25, {"type": "string", "pattern": r"\w" * 50_000}),
    ],
    ids=["time", "memory"],
)
def test_a_schema_that_is_too_costly_to_compile_is_refused(monkeypatch, limit, most, schema):
    monkeypatch.setattr(confined, limit, most)
    read_grammar({"title": limit}, None)
    with pytest.raises(omnihal.InvalidRequest, match="too much time or memory"):
        read_grammar(schema, None)


def test_a_remote_reference_is_refused_and_never_fetched(model):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as mock:
        calls = []
        mock.verify_request = lambda *given: calls.append(given)
        threading.Thread(target=mock.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(omnihal.InvalidRequest, match="does not fetch"):
                model.stream_text([7], json_schema={"$ref": f"http://127.0.0.1:{mock.server_port}/a.json"})
        finally:
            mock.shutdown()
    assert calls == []


def test_without_llguidance_only_a_constraint_fails_and_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with omnihal.load("tiny-text", device="cpu", random_weights=True, max_batch=1, max_context=16) as model:
        model.warm_up()
        with pytest.raises(omnihal.InvalidRequest, match="pip install llguidance"):
            model.generate("Hi", regex="a")


def test_the_command_takes_a_regex_or_a_schema_as_text_or_a_file(tmp_path, capsys):
    command, file = (
        ["generate", "tiny-text", "Hi", "--random-weights", "--device", "cpu"],
        tmp_path / "s.json",
    )
    file.write_text(json.dumps(SCHEMA), encoding="utf-16")
    for flags in (
        ["--json-schema", str(file)],
        ["--json-schema", json.dumps(SCHEMA)],
        ["--regex", SCHEMA_TEXT],
    ):
        assert run([*command, *flags]) == 0
        assert re.fullmatch(SCHEMA_TEXT + "\n", capsys.readouterr().out)
    assert run([*command, "--json-schema", str(tmp_path / "absent.json")]) == 2
    assert "cannot read" in capsys.readouterr().err
