"""lm-eval scores SmolLM2 through the server as it does through transformers."""

import pytest

pytest.importorskip("lm_eval")

from tests.servers import serve
from tests.text_cases import smollm_folder

pytestmark = pytest.mark.frameworks

CHOICES = [("The capital of France is", city) for city in (" Paris", " Rome", " Zürich, of course")]
PASSAGES = [("A harbour at dawn: gulls, nets and one red boat. 🙂",)]
QUESTIONS = [("Question: What is 2 + 3?\nAnswer:", {"until": ["\n"], "max_gen_toks": 8, "do_sample": False})]


@pytest.fixture(scope="module")
def folder():
    return str(smollm_folder())


def results(model):
    from lm_eval.api.instance import Instance

    kinds = {"loglikelihood": CHOICES, "loglikelihood_rolling": PASSAGES, "generate_until": QUESTIONS}
    return [
        getattr(model, kind)([Instance(kind, {}, arguments, index) for index, arguments in enumerate(asked)])
        for kind, asked in kinds.items()
    ]


def test_the_three_kinds_of_request(folder):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    flags = ("--max-batch", 2, "--max-context", 128, "--dtype", "float32", "--served-model-name", "smol")
    with serve(folder, *flags) as server:
        ours = LocalCompletionsAPI(base_url=f"{server.url}/v1/completions", model="smol", tokenizer=folder)
        choices, passages, answers = results(ours)
    expected = results(HFLM(folder, device="cpu", dtype="float32"))
    scores, greedy = zip(*expected[0], strict=True)
    assert [score for score, _ in choices] == pytest.approx(scores, abs=1e-3)
    assert tuple(is_greedy for _, is_greedy in choices) == greedy
    assert passages == pytest.approx(expected[1], abs=1e-3)
    assert answers == expected[2]
