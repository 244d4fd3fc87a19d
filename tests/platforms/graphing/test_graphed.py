"""`graphed` gives what the function gives, whether it replays or not."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from ci import ROOT
from omnihal.platforms import graphed, open_platform
from omnihal.platforms.errors import Error


@pytest.fixture
def device(target):
    """Outside the execution mode, as another project's code is."""
    platform = open_platform(**target)
    if not platform.info.graphs:
        pytest.skip("needs graphs")
    return platform.device


@pytest.fixture
def on(device):
    return lambda *values: torch.tensor(values, device=device)


def test_a_replay_runs_no_python_and_its_results_may_be_kept(on, caplog):
    calls = []

    def double(x, options):
        calls.append(1)
        return {"sum": x * options["factor"] + options["shift"], "more": (x, None)}

    step = graphed(double, on(1.0, 2.0), {"factor": 2, "shift": on(0.0)})
    calls.clear()
    first, second = (step(on(x, 5.0), {"factor": 2, "shift": on(1.0)}) for x in (3.0, 4.0))
    first["sum"] += 1
    assert (first["sum"].tolist(), second["sum"].tolist()) == ([8, 12], [9, 11])
    assert first["more"][0].tolist() == [3, 5] and first["more"][1] is None
    assert (calls, step.reason, caplog.messages) == ([], None, [])


def test_two_functions_replay_in_any_order(on):
    steps = [graphed(lambda x, n=n: (x + 1) * n, on(0.0)) for n in (2, 3)]
    assert [steps[at](on(4.0)).item() for at in (1, 0, 1)] == [15, 10, 15]


def test_state_in_tensors_moves_only_with_the_callers_calls(on):
    cache, length = on(0.0, 0.0, 0.0, 0.0), on(0)

    def append(x):
        cache[:2] += 1
        cache.index_copy_(0, length, x)
        length.add_(1)
        return cache.sum()

    step = graphed(append, on(9.0))
    assert (cache.tolist(), length.item(), step.reason) == ([0, 0, 0, 0], 0, None)
    assert [step(on(x)).item() for x in (5.0, 6.0, 7.0)] == [6, 12, 21]
    assert (cache.tolist(), length.item()) == ([7, 7, 7, 0], 3)


def test_an_input_that_the_function_changes_is_changed(on):
    def advance(position, stride):
        return position.add_(stride) + stride

    example, position = on(1), on(10)
    step = graphed(advance, example, on(1))
    assert (step(position, on(2)).item(), position.item(), example.item(), step.reason) == (14, 12, 1, None)
    assert step(position, position).item() == 48


def test_running_statistics_move_only_with_the_callers_calls(device, on):
    norm, x = torch.nn.BatchNorm1d(1, momentum=0.5).to(device), on([1.0], [3.0])
    step = graphed(norm, x)
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (0, 0)
    step(x)
    assert (norm.running_mean.item(), norm.num_batches_tracked.item()) == (1, 1)


def test_random_numbers_are_those_of_eager_calls(on):
    def noisy(x):
        return x + torch.rand_like(x)

    def draws(make):
        torch.manual_seed(0)
        step = make(noisy, on(0.0, 0.0))
        return [step(on(0.0, 0.0)).tolist() for _ in range(2)]

    assert draws(graphed) == draws(lambda function, x: function)


def test_other_inputs_run_eagerly_with_one_warning(on, caplog):
    step = graphed(lambda x, n: x * n, on(1.0, 2.0), 2)
    for x, n in [(on(3.0), 2), (on(1, 2), 2), (on(1.0, 2.0), 3), (on([1.0, 2.0]), 2)]:
        torch.testing.assert_close(step(x, n).cpu(), (x * n).cpu())
        assert "differ from the examples" in step.reason
    assert (step(on(4.0, 5.0), 2).tolist(), step.reason, len(caplog.messages)) == ([8, 10], None, 1)


@pytest.mark.parametrize(
    "reading",
    [
        lambda x: x * x.sum().item(),
        lambda x: x * x.tolist()[0],
        lambda x: x * float(np.asarray(x.cpu()).sum()),
        lambda x: x + 1 if x[0] > 0 else x - 1,
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0)[0],
    ],
)
def test_a_function_that_reads_values_runs_eagerly_and_says_why(on, caplog, reading):
    count = on(0)
    step = graphed(lambda x: (count.add_(1), reading(x))[1], on(1.0, 2.0))
    assert (step(on(-3.0, 4.0)).tolist(), count.item()) == (reading(on(-3.0, 4.0)).tolist(), 1)
    assert "values on the host" in step.reason and step.reason in caplog.text


def test_state_in_python_is_put_back_and_the_function_runs_eagerly(on):
    cache, position = SimpleNamespace(keys=on(1.0)), 0

    def grow(x):
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys.argmin()

    def count(x):
        nonlocal position
        position += 1
        return (x + position).argmax()

    for function in (grow, count):
        step = graphed(function, on(2.0))
        step(on(3.0))
        assert "differ from call to call" in step.reason
    assert (cache.keys.tolist(), position) == ([1, 3], 1)


def test_state_that_the_first_call_makes_is_not_moved(on):
    state = {}

    def total(x):
        return state.setdefault("total", torch.zeros_like(x)).add_(x).clone()

    step = graphed(total, on(5.0))
    assert step(on(1.0)).item() == 1 and "call it once before" in step.reason
    step = graphed(total, on(5.0))
    assert (step(on(2.0)).item(), step.reason) == (3, None)


def test_a_graph_that_disagrees_is_not_used(on):
    numbers = iter(range(100))
    step = graphed(lambda x: x + torch.tensor(next(numbers)), on(0.0))
    assert (step(on(0.0)) - step(on(0.0))).item() == -1 and "other results" in step.reason


def test_a_failed_capture_leaves_the_state_and_the_device_usable(on):
    total, calls = on(0.0), iter(range(100))

    def failing(x):
        total.add_(x)
        if next(calls) == 3:
            raise Error("no room")
        return total.clone()

    step = graphed(failing, on(5.0))
    assert (step(on(1.0)).item(), step.reason) == (1, "no room")
    assert graphed(lambda x: x + 1, on(1.0)).reason is None


def test_an_array_as_an_input_is_not_frozen(on):
    array = np.ones(1)
    step = graphed(lambda x, array: x * float(array[0]), on(2.0), array)
    array[0] = 3
    assert step(on(2.0), array).item() == 6 and "ndarray" in step.reason


def test_without_graphs_the_function_is_not_tried(monkeypatch):
    monkeypatch.setattr("omnihal.platforms.devices.cpu.native_library", lambda: "no compiler")
    calls = []
    step = graphed(lambda x: calls.append(1) or x + 1, torch.zeros(1))
    assert (step(torch.ones(1)).item(), calls, step.reason) == (2, [1], "cpu has no graphs")


@pytest.mark.slow
def test_the_manuals_example_replays_and_gives_transformers_tokens(device, monkeypatch):
    """On a small random Llama, so that it needs no download."""
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, initializer_range=0.3, eos_token_id=None, **sizes)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[5, 6, 7, 8]])
    expected = model.generate(prompt, max_new_tokens=16, do_sample=False)[0, 4:].tolist()

    def tokenizer(text, return_tensors):
        return SimpleNamespace(input_ids=prompt)

    tokenizer.decode = torch.Tensor.tolist
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: tokenizer)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda name, dtype: model)
    monkeypatch.setattr("omnihal.platforms.open_platform", lambda: SimpleNamespace(device=device))
    printed = []
    names = {"print": printed.append}
    exec(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs/using/graphed.md").read_text())[1], names)
    assert (printed, names["step"].reason) == ([expected], None) and len(set(expected)) > 4
