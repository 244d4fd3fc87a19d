"""`python -m benchmarks.cpu_drafts`: tokens a second with and without drafts, on real weights."""

import statistics
import sys
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from time import perf_counter, process_time
from typing import Annotated

import torch
import typer
from typer import Option

import omnihal

_LETTER = (
    "Dear Anna, thank you for the parcel that arrived on Tuesday. The children opened it before I was "
    "home, and by the evening half of the biscuits had gone. We have had rain for nine days now, and the "
    "river has come up to the second step of the mill. Our neighbour has moved his sheep to the upper "
    "field, where they stand under the oaks and look at us with reproach. I have begun to repair the "
    "boat, although the wood is worse than I had feared, and the paint that I ordered is the wrong shade "
    "of green. If the weather clears we shall drive to the coast on Saturday, and I will send you a "
    "picture of the lighthouse. Please give my regards to your mother, and tell her that the apple tree "
    "she planted has finally borne fruit."
)
TASKS = {
    "Copy and edit": f"{_LETTER}\n\nRepeat the letter above word for word, but change Anna to Maria.",
    "Explain": "Explain why the sky is blue, and why sunsets are red.",
    "Tell a story": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
}


def main(
    model: Annotated[
        str, Option(help="A folder or a Hugging Face id.")
    ] = "HuggingFaceTB/SmolLM2-360M-Instruct",
    draft: Annotated[str, Option(help="'ngram' or a smaller model.")] = "ngram",
    draft_tokens: Annotated[int | None, Option()] = None,
    threads: Annotated[int, Option(min=1)] = 2,
    tokens: Annotated[int, Option(min=2, help="The most in a reply.")] = 160,
    repeats: Annotated[int, Option(min=1)] = 5,
    cpu_time: Annotated[bool, Option("--cpu-time", help="For a busy machine, with one thread.")] = False,
) -> None:
    """Greedy replies, timed from the first token to the last. The two settings take turns."""
    torch.set_num_threads(threads)
    clock = process_time if cpu_time else perf_counter
    load = partial(omnihal.load, model, device="cpu", max_batch=1, max_context=1024, worker="thread")
    print(
        "| Task | Tokens | Plain, a second | With drafts | Ratio | Drafted | Accepted |\n"
        + "| --- " * 7
        + "|"
    )
    with ExitStack() as stack:
        plain = stack.enter_context(load())
        drafting = stack.enter_context(load(draft=draft, draft_tokens=draft_tokens))
        plain.warm_up()
        drafting.warm_up()
        for task, prompt in TASKS.items():
            rates, replies, before = defaultdict(list), set(), drafting.stats()
            for each in (plain, drafting) * repeats:
                chunks = [
                    (clock(), *c.token_ids)
                    for c in each.stream_text(prompt, temperature=0, max_tokens=tokens)
                ]
                rates[each].append((len(chunks) - 1) / (chunks[-1][0] - chunks[0][0]))
                replies.add(tuple(id for _, id in chunks))
            if len(replies) > 1:
                sys.exit(f"{task}: the replies differ")
            after, (without, with_drafts) = drafting.stats(), map(statistics.median, rates.values())
            drafted = (after.drafted_tokens - before.drafted_tokens) // repeats
            accepted = (after.accepted_tokens - before.accepted_tokens) // repeats
            figures = (
                f"{without:.1f} | {with_drafts:.1f} | {with_drafts / without:.2f} | {drafted} | {accepted}"
            )
            print(f"| {task} | {len(chunks)} | {figures} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
