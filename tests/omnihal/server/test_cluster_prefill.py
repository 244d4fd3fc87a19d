"""One of Ray's replicas reads prompts and thinks, and another answers."""

import base64
import io

import numpy as np
import pytest
from PIL import Image

import omnihal
from tests.image_cases import TINY
from tests.omnihal.server.test_cluster import started_cluster

pytestmark = pytest.mark.ranks

SETTINGS = {"device": "cpu", "dtype": "float32", "max_batch": 1, "max_context": 512, "prefix_cache": False}
ARGUMENTS = {"model": str(TINY), "num_cpus": 0.25, "api_key": "secret"}
PREFILL = {"prefill_replicas": 1, "prefill_min_tokens": 32, "prefill_timeout": 15}
PROMPT = list(range(40))
SAMPLED = {"max_tokens": 8, "temperature": 1, "seed": 3, "ignore_eos": True}
DRAWING = {"prompt": "A fox.", "steps": 2, "seed": 1, "think": True}


def test_answers_are_those_of_one_engine_with_a_transfer_and_when_it_is_late():
    with omnihal.load(TINY, **SETTINGS) as model:
        expected, picture = model.generate(PROMPT, **SAMPLED).token_ids, model.image(size=(32, 32), **DRAWING)
    with started_cluster() as cluster:

        def complete(prompt):
            body = SAMPLED | {"prompt": prompt, "return_token_ids": True}
            reply = cluster.http.post("/v1/completions", json=body).raise_for_status().json()
            return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

        def restored_tokens():
            lines = cluster.http.get("/metrics").text.splitlines()
            return next(float(x.split()[1]) for x in lines if x.startswith("omnihal_restored_tokens_total"))

        cluster.deploy_from_a_config_file(ARGUMENTS | SETTINGS | PREFILL)
        cluster.wait_for_replicas(1)
        assert complete(PROMPT) == (expected, 32)
        assert complete(PROMPT[:31])[1] == 0

        reply = cluster.http.post("/v1/images/generations", json=DRAWING | {"size": "32x32"})
        drawn = Image.open(
            io.BytesIO(base64.b64decode(reply.raise_for_status().json()["data"][0]["b64_json"]))
        )
        np.testing.assert_allclose(np.array(drawn, int), np.array(picture.image, int), atol=1)
        assert restored_tokens() > 32 + picture.prompt_tokens

        (prefiller,) = (each for each in cluster.workers() if "prefill" in each.parent().cmdline()[0])
        prefiller.suspend()
        assert complete(PROMPT) == (expected, 0)
        assert complete(PROMPT) == (expected, 0)
