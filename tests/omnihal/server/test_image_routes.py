"""Images in and out of a real server, through the official client."""

import base64
import http.client
import io
import json
from contextlib import closing

import numpy as np
import psutil
import pytest
from PIL import Image

pytest.importorskip("fastapi")

import openai

from omnihal.image.encoding import to_image
from tests.image_cases import CASES, DATA, TOLERANCE, golden
from tests.servers import wait_until

PHOTO = DATA / "inputs" / "a.png"
PHOTO_URL = "data:image/png;base64," + base64.b64encode(PHOTO.read_bytes()).decode()
GENERATIONS, EDITS, CHAT = "/v1/images/generations", "/v1/images/edits", "/v1/chat/completions"
FOX = {"prompt": "A fox.", "seed": 1}


@pytest.fixture
def server(image_server):
    yield image_server
    assert "Traceback" not in image_server.log()


def opened(data):
    return Image.open(io.BytesIO(base64.b64decode(data.rpartition(",")[2])))


def blank(width, height):
    Image.new("RGB", (width, height)).save(file := io.BytesIO(), "png")
    return file.getvalue()


def arguments(name):
    """A golden case's prompt and size, and the fields that the official client has no names for."""
    given = dict(CASES[name]["request"])
    size, photos = f"{given.pop('width')}x{given.pop('height')}", given.pop("images", ())
    given["steps"] = given.pop("num_steps")
    uploads = {"image": [DATA / each for each in photos]} if photos else {}
    return {"prompt": given.pop("prompt"), "size": size, "extra_body": given, **uploads}


def alike(*pictures):
    """A cached prefix or another batch may move a pixel by a level."""
    first, *others = (np.array(opened(x) if isinstance(x, str) else x, int) for x in pictures)
    return all(np.abs(other - first).max() <= TOLERANCE["uint8_max_diff"] for other in others)


def assert_golden(data, name):
    assert alike(data, to_image(golden(CASES[name])["image"]))


def part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def said(*parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return {"role": "user", "content": content}


def on_every_route(server, fields):
    drawing = {"messages": [said(FOX["prompt"])], "modalities": ["image"]}
    form = {name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()}
    return [
        server.http.post(GENERATIONS, json=FOX | fields),
        server.http.post(EDITS, json=FOX | {"images": [{"image_url": PHOTO_URL}]} | fields),
        server.http.post(EDITS, data=FOX | form, files={"image": PHOTO.read_bytes()}),
        server.http.post(CHAT, json=drawing | fields),
    ]


def test_a_golden_picture_comes_with_its_thought_seed_and_usage(server):
    expected = CASES["t2i_think"]["expected"]
    reply = server.openai.images.generate(model="dall-e-2", quality="hd", user="me", **arguments("t2i_think"))
    (picture,) = reply.data
    assert_golden(picture.b64_json, "t2i_think")
    assert (picture.thought, picture.seed, picture.url, reply.size) == (expected["text"], 5, None, "64x96")
    usage, thought = reply.usage, len(expected["token_ids"])
    assert usage.input_tokens == usage.input_tokens_details.text_tokens == expected["prompt_tokens"]
    assert (usage.output_tokens_details.text_tokens, usage.output_tokens_details.image_tokens) == (thought, 6)
    assert usage.total_tokens == usage.input_tokens + thought + 6


def test_a_golden_edit_is_the_same_uploaded_and_in_json(server):
    given = arguments("edit_two_images")
    uploaded = server.openai.images.edit(**given)
    assert_golden(uploaded.data[0].b64_json, "edit_two_images")
    assert uploaded.usage.input_tokens_details.image_tokens == 2 * 20 * 14
    # The server may read the folder of inputs.
    images = [{"image_url": PHOTO_URL}, {"image_url": given.pop("image")[1].as_uri()}]
    reply = server.openai.images.edit(images=images, response_format="url", **given)
    assert reply.data[0].url.startswith("data:image/png;base64,")
    assert_golden(reply.data[0].url, "edit_two_images")


@pytest.mark.parametrize("name", ["t2i_cfg", "edit_one_image"])
def test_a_stream_brings_previews_and_then_the_golden_picture(server, name):
    images, kind = server.openai.images, "image_edit" if "edit" in name else "image_generation"
    call = images.edit if "edit" in name else images.generate
    *previews, last = call(stream=True, partial_images=2, **arguments(name))
    assert [(x.type, x.partial_image_index) for x in previews] == [
        (f"{kind}.partial_image", i) for i in (0, 1)
    ]
    assert len({each.b64_json for each in (*previews, last)}) == 3
    assert (last.type, last.usage.input_tokens) == (
        f"{kind}.completed",
        CASES[name]["expected"]["prompt_tokens"],
    )
    assert_golden(last.b64_json, name)


def test_each_of_n_pictures_can_be_drawn_again_from_its_seed(server):
    two = server.openai.images.edit(image=PHOTO, prompt="Redder.", n=2).data
    again = server.openai.images.edit(image=PHOTO, prompt="Redder.", n=2, extra_body={"seed": two[1].seed})
    assert alike(two[1].b64_json, again.data[0].b64_json) and not alike(two[0].b64_json, two[1].b64_json)
    assert again.data[1].seed == two[1].seed + 1 == two[0].seed + 2


@pytest.mark.parametrize("seeds", [[-2, -1], [2**64 - 1, 0]])
def test_a_seed_comes_back_as_it_was_given(server, seeds):
    reply = server.http.post(GENERATIONS, json=FOX | {"seed": seeds[0], "n": 2}).json()
    assert [picture["seed"] for picture in reply["data"]] == seeds


def test_the_servers_defaults_apply_and_an_edit_keeps_its_photos_shape(server):
    def drawn(**fields):
        return (
            server.http.post(GENERATIONS, json=FOX | fields).raise_for_status().json()["data"][0]["b64_json"]
        )

    assert alike(drawn(size="auto"), drawn(width=64, height=64, steps=2, cfg_scale=1))
    ours = {"steps": 3, "cfg_scale": 2, "timestep_shift": 1}
    assert alike(
        picture := drawn(**ours),
        drawn(num_inference_steps=3, guidance_scale=2, extra_params={"timestep_shift": 1}),
        drawn(true_cfg_scale=2, timestep_shift=1, extra_params={"steps": 3, "t_eps": 0.02}),
    )
    assert not any(alike(picture, drawn(**ours | {name: None})) for name in ours)
    assert server.openai.images.edit(image=blank(400, 100), prompt="Redder.").size == "128x32"
    with pytest.raises(openai.BadRequestError, match="one side may be at most 200 times"):
        server.openai.images.edit(image=blank(20_000, 1), prompt="Redder.")


def test_numbered_uploads_come_in_the_order_of_their_numbers(server):
    files = {"image[10]": blank(100, 400), "image[2]": blank(400, 100)}
    assert server.http.post(EDITS, data=FOX, files=files).json()["size"] == "128x32"


def test_megabytes_go_in_and_come_out(server):
    noise = np.random.default_rng(0).integers(0, 256, (700, 700, 3), np.uint8)
    Image.fromarray(noise).save(photo := io.BytesIO(), "png")
    url = "data:image/png;base64," + base64.b64encode(photo.getvalue()).decode()
    fields = {"prompt": "Redder.", "size": "640x640", "extra_body": {"seed": 1, "steps": 1}}
    (uploaded,) = server.openai.images.edit(image=photo.getvalue(), **fields).data
    assert len(uploaded.b64_json) > 2**20 and opened(uploaded.b64_json).size == (640, 640)
    (linked,) = server.openai.images.edit(images=[{"image_url": url}], **fields).data
    assert alike(linked.b64_json, uploaded.b64_json)


def test_formats_and_compression(server):
    def drawn(**fields):
        return (
            server.openai.images.generate(prompt="A fox.", extra_body={"seed": 1}, **fields).data[0].b64_json
        )

    for format in ("jpeg", "webp"):
        best, small = drawn(output_format=format), drawn(output_format=format, output_compression=0)
        assert opened(best).format == opened(small).format == format.upper() and len(small) < len(best)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"mask": PHOTO_URL}, "mask"),
        ({"negative_prompt": "blur"}, "negative_prompt"),
        ({"lora": {"path": "other"}}, "lora"),
        ({"extra_params": {"t_eps": 0.05}}, "extra_params.t_eps"),
        ({"background": "transparent"}, "background"),
        ({"output_format": "gif"}, "output_format"),
        ({"output_compression": 50}, "output_compression"),
        ({"partial_images": 1}, "partial_images"),
        ({"guidance_scale": 2, "true_cfg_scale": 3}, "true_cfg_scale"),
        ({"size": "large"}, "size"),
        ({"size": "64x64", "width": 32, "height": 32}, "size"),
        ({"size": "4096x4096"}, "size"),
        ({"size": "65x64"}, "size"),
        ({"cfg_interval": [1, 0]}, "cfg_interval"),
        ({"temperature": 0.7}, "temperature"),
        ({"extra_body": {"extra_params": {"steps": 1}}}, "extra_body.extra_params"),
        ({"n": 11}, "n"),
        ({"steps": 0}, "steps"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_alike_on_every_route(server, fields, param):
    for response in on_every_route(server, fields):
        assert response.status_code == 400 and response.json()["error"]["param"] == param, response.text


def test_guidance_by_photos_is_refused_by_name_where_there_are_none(server):
    response = server.http.post("/v1/images/generations", json=FOX | {"img_cfg_scale": 2})
    assert response.status_code == 400 and response.json()["error"]["param"] == "img_cfg_scale"


def test_no_odd_value_in_any_field_is_a_500(server):
    fields = server.http.get("/openapi.json").json()["paths"][EDITS]["post"]["requestBody"]["content"]
    odd = (True, -1, 2**64, 1e308, float("nan"), "\ud800", [[], {}], {"": {}})
    for name in (*fields["application/json"]["schema"]["properties"], "images", "extra_params"):
        for value in odd:
            body = json.dumps({"prompt": "", "images": [PHOTO_URL]} | {name: value})
            assert server.http.post(EDITS, content=body).status_code in (400, 404), body
    for form in ({"extra_params": "1", "extra_params[steps]": "1"}, {"steps": "[" * 1000}, {"n": ["1", "2"]}):
        assert (
            server.http.post(EDITS, data=FOX | form, files={"image": PHOTO.read_bytes()}).status_code == 400
        )


def test_photos_come_only_through_the_loader_and_only_to_edits(server):
    outside = str(DATA / "cases.json")
    for response in (
        server.http.post(EDITS, json=FOX | {"images": [{"image_url": outside}]}),
        server.http.post(EDITS, data=FOX | {"image": outside}),
        server.http.post(CHAT, json={"messages": [said("What?", part(outside))]}),
    ):
        assert "outside the server's --allowed-local-media-path" in response.json()["error"]["message"]
    for path, body, cause in (
        (CHAT, {"messages": [said("What?") | {"images": [str(PHOTO)]}]}, "images is not supported"),
        (GENERATIONS, FOX | {"image": PHOTO_URL}, "/v1/images/edits"),
        (EDITS, FOX, "needs an image"),
        (EDITS, FOX | {"images": [PHOTO_URL] * 17}, "at most 16"),
        (EDITS, FOX | {"images": [{"file_id": "file-1"}]}, "no file_id"),
        (EDITS, FOX | {"images": ["data:image/png;base64,AAAA"], "stream": True}, "not an image"),
    ):
        response = server.http.post(path, json=body)
        assert response.status_code == 400 and cause in response.text


def test_a_stream_begins_while_the_engine_is_busy(server):
    (worker,) = psutil.Process(server.process.pid).children()
    worker.suspend()
    try:
        stream = server.openai.images.generate(prompt="A fox.", stream=True, n=2, timeout=30)
    finally:
        worker.resume()
    assert sorted(each.index for each in stream) == [0, 1]


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_cancels(server, stream):
    cancelled = 'omnihal_requests_total{outcome="cancelled"}'
    before = server.metrics()[cancelled]
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)) as link:
        long = {"stream": stream, "n": 2, "steps": 1000, "size": "512x512"}
        link.request("POST", GENERATIONS, json.dumps(FOX | long))
        wait_until(lambda: server.metrics()["omnihal_requests_running"])
    server.wait_idle()
    assert server.metrics()[cancelled] == before + 1


def test_chat_reads_a_golden_image_and_images_in_earlier_turns(server):
    def answer(*messages, **fields):
        fields = {"max_tokens": 4, "temperature": 0} | fields
        return server.openai.chat.completions.create(model=server.model, messages=messages, **fields)

    request, expected = CASES["i2t"]["request"], CASES["i2t"]["expected"]
    asked = said(request["prompt"], part(PHOTO_URL))
    reply = answer(asked, max_tokens=request["max_new_tokens"])
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
        expected["text"],
        expected["prompt_tokens"],
    )
    later = answer(asked, {"role": "assistant", "content": "Yes."}, said("And this?", part(PHOTO_URL)))
    assert later.usage.prompt_tokens > expected["prompt_tokens"] + 10 * 7
    between = answer(said(part(PHOTO_URL), "or", part("c.png")), logprobs=True)
    placed = answer(said("<image>\nor\n<image>", part(PHOTO_URL), part("c.png")), logprobs=True)
    scores = [[each.logprob for each in x.choices[0].logprobs.content] for x in (between, placed)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)


@pytest.mark.filterwarnings("ignore:Pydantic serializer")  # The client expects content to be a string.
def test_chat_draws_and_edits_whole_and_streamed(server):
    given = arguments("edit_think")
    fields = {"model": server.model, "messages": [said(given["prompt"], part(PHOTO_URL))]}
    fields |= {"modalities": ["text", "image"], "extra_body": given["extra_body"] | {"size": given["size"]}}
    (whole,) = server.openai.chat.completions.create(**fields).choices
    assert_golden(whole.message.content[0]["image_url"]["url"], "edit_think")
    assert (whole.message.reasoning_content, whole.seed) == (CASES["edit_think"]["expected"]["text"], 24)
    with server.openai.chat.completions.stream(**fields) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert_golden(streamed.message.content[0]["image_url"]["url"], "edit_think")
    assert (streamed.message.reasoning_content, streamed.finish_reason) == (
        whole.message.reasoning_content,
        "stop",
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"modalities": ["image"], "messages": [said("A fox."), said("Redder.")]}, "messages"),
        ({"modalities": ["image"], "regex": "a"}, "regex"),
        ({"modalities": ["image"], "guided_choice": ["a"]}, "guided_choice"),
        ({"modalities": ["image"], "presence_penalty": 1}, "presence_penalty"),
        ({"modalities": ["image"], "think": True, "max_tokens": 5}, "max_tokens"),
        ({"messages": [said(part(PHOTO_URL), part("data:;base64,AAAA"))]}, "messages[0].content[1]"),
        ({"messages": [said("word " * 3000)]}, "messages"),
        ({"modalities": ["audio"]}, "modalities"),
        ({"size": "64x64"}, "size"),
        ({"messages": [said(part(PHOTO_URL)) | {"role": "assistant"}]}, "messages[0].content[0]"),
        ({"messages": [said(*[part(PHOTO_URL)] * 17)]}, "messages"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_chat_drops_nothing_silently(server, fields, param):
    response = server.http.post(CHAT, json={"messages": [said("A fox.")]} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_other_models_are_refused(server, custom_voice_server):
    with pytest.raises(openai.NotFoundError, match="unknown model"):
        server.openai.images.generate(model="flux", prompt="A fox.")
    with pytest.raises(openai.BadRequestError, match="a speech model, not an image model"):
        custom_voice_server.openai.images.edit(image=PHOTO, prompt="A fox.")


def test_the_picture_is_the_same_after_a_deep_sleep(server):
    server.http.post("/sleep?level=2").raise_for_status()
    try:
        assert [each.json()["error"]["code"] for each in on_every_route(server, {})] == ["asleep"] * 4
        assert server.metrics()["omnihal_asleep"] == 1
    finally:
        server.http.post("/wake_up").raise_for_status()
    assert_golden(server.openai.images.generate(**arguments("t2i_cfg")).data[0].b64_json, "t2i_cfg")


def test_a_seed_of_minus_one_is_random(server):
    drawn, edited, chatted = (reply.json() for reply in on_every_route(server, {"seed": -1})[:3])
    seeds = [
        each["seed"] for reply in (drawn, edited, chatted) for each in reply.get("data") or reply["choices"]
    ]
    assert len(set(seeds)) == 3 and min(seeds) >= 0


@pytest.mark.parametrize(
    ("route", "body", "reused"),
    [
        (GENERATIONS, FOX, False),
        (EDITS, FOX | {"image": PHOTO_URL, "cfg_scale": 2}, False),
        (CHAT, {"messages": [said("A fox.")], "modalities": ["image"]}, False),
        (CHAT, {"messages": [said(part(PHOTO_URL), "What is this? " * 9)], "max_tokens": 1}, True),
    ],
    ids=["generation", "edit", "picture in a chat", "question"],
)
def test_callers_share_no_cached_pages_and_pictures_use_none(server, route, body, reused):
    def cached(name):
        before = server.metrics()["omnihal_cached_tokens_total"]
        server.http.post(route, json=body | {"user": name}).raise_for_status()
        return server.metrics()["omnihal_cached_tokens_total"] > before

    assert [cached(name) for name in ("ann", "bob", "ann")] == [False, False, reused]
