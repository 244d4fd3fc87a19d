"""Groups of flags that several commands share. A flag that is left out takes the library's default."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from omnihal.plan import Plan

ModelArgument = Annotated[str, Argument(help="A checkpoint's folder, or a Hugging Face id.")]
JsonFlag = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class DeviceFlags:
    device: Annotated[str, Option(help="cpu, cuda, cuda:1, rocm, mps, ... See omnihal platforms.")] = "auto"
    simulate: Annotated[bool, Option("--simulate", help="Run that platform over the simulator.")] = False
    simulate_options: Annotated[str, Option(help="The simulator's switches, such as arch=2.1.")] = ""

    def settings(self) -> dict[str, Any]:
        return {"device": self.device, "simulate": self.simulate_options or self.simulate}


@dataclass(frozen=True)
class LoadFlags(DeviceFlags):
    revision: Annotated[str | None, Option(help="A branch, tag or commit on Hugging Face.")] = None
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "auto"
    quantize: Annotated[str | None, Option(help="Round 16-bit weights to fp8, int8 or int4.")] = None
    kernels: Annotated[str, Option(help="'reference' uses plain PyTorch only.")] = "auto"
    strict: Annotated[bool, Option("--strict", help="A failed kernel or capture is an error.")] = False
    compile: Annotated[bool, Option("--compile", help="Use torch.compile, in a worker process.")] = False
    threads: Annotated[int | None, Option(help="CPU threads, in a worker process.")] = None
    graphs: Annotated[bool, Option(help="Capture and replay graphs.")] = True
    overlap: Annotated[bool, Option(help="Launch a step before the last is read.")] = True
    prefix_cache: Annotated[bool, Option(help="Reuse the pages of equal prefixes.")] = True
    worker: Annotated[str, Option(help="Where the engine runs: thread or process.")] = "auto"
    max_batch: Annotated[int | None, Option(help="Requests that run at once.")] = None
    max_context: Annotated[int | None, Option(help="Tokens of one request.")] = None
    kv_tokens: Annotated[int | None, Option(help="The size of the KV pool.")] = None
    host_kv_tokens: Annotated[int | None, Option(help="Host memory for KV that leaves the pool.")] = None
    kv_dtype: Annotated[str, Option(help="'fp8' keeps the KV pool in 8 bits.")] = "auto"
    prefill_chunk: Annotated[int | None, Option(help="Prompt tokens in one step.")] = None
    memory_fraction: Annotated[float | None, Option(help="Of the device, for weights and KV pool.")] = None
    draft: Annotated[str | None, Option(help="'ngram' or a smaller model, to guess tokens.")] = None
    draft_tokens: Annotated[int | None, Option(help="The most guesses that a step checks.")] = None
    tensor_parallel: Annotated[int | None, Option(help="Ranks that each hold a part of every layer.")] = None
    expert_parallel: Annotated[int | None, Option(help="Ranks that each hold some of the experts.")] = None
    pipeline_parallel: Annotated[int | None, Option(help="Ranks that each hold a run of the layers.")] = None
    pipeline_layers: Annotated[str | None, Option(metavar="N,N...", help="The layers of each of those.")] = (
        None
    )
    cfg_parallel: Annotated[int | None, Option(help="Ranks that share an image's guidance branches.")] = None
    launched: Annotated[bool, Option("--launched", help="Be one of the ranks that torchrun starts.")] = False
    rank_timeout: Annotated[float | None, Option(help="Seconds that ranks may make no progress.")] = None
    lora: Annotated[str | None, Option(help="An adapter to merge into the weights.")] = None
    lora_scale: Annotated[float | None, Option(help="The adapter's strength. 1 is as trained.")] = None
    tokenizer: Annotated[str | None, Option(help="A folder or Hugging Face id to take it from.")] = None
    chat_template: Annotated[str | None, Option(help="A file or Jinja, in place of the model's.")] = None
    override_generation_config: Annotated[
        str | None, Option(metavar="JSON", help="Replaces keys of generation_config.json.")
    ] = None
    voices_dir: Annotated[str | None, Option(help="The folder of saved voices.")] = None
    random_weights: Annotated[bool | None, Option(help="Build from the configs alone.")] = None

    def settings(self) -> dict[str, Any]:
        own = {name: value for name, value in asdict(self).items() if name != "simulate_options"}
        return own | super().settings()

    def plan(self, model: str) -> "Plan":
        from omnihal.plan import Plan
        from omnihal.runtime.settings import Settings

        return Plan.make(model, Settings.parse(**self.settings())).lead()


@dataclass(frozen=True)
class SamplingFlags:
    temperature: Annotated[float | None, Option(help="0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="0 keeps every token.")] = None
    top_p: Annotated[float | None, Option(help="1 keeps every token.")] = None
    repetition_penalty: Annotated[float | None, Option(help="1 is none.")] = None
    seed: Annotated[int | None, Option(help="Makes a sampled result repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on to the length limit.")] = False


def expand_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each field of a command's dataclass parameters as a flag."""
    declared = inspect.signature(command).parameters.values()
    groups = {p.name: p.annotation for p in declared if dataclasses.is_dataclass(p.annotation)}
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [p.replace(kind=keyword) for p in declared if p.name not in groups]
    for group in groups.values():
        parameters += [
            inspect.Parameter(field.name, keyword, default=field.default, annotation=field.type)
            for field in dataclasses.fields(group)
        ]

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        built = {
            name: group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})  # type: ignore[operator]
            for name, group in groups.items()
        }
        command(**values, **built)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded
