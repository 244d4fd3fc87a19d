"""The kernel of nearly every op: check the rules, then run the CPU's kernel on host aliases."""

import functools
from typing import Any

import torch
from torch import Tensor

from omnihal.platforms.sim import host_trips, private, tf32, waits
from omnihal.platforms.sim.capture import captures
from omnihal.platforms.sim.generators import checked_generator
from omnihal.platforms.sim.launch import produce, use
from omnihal.platforms.sim.memory import host_empty
from omnihal.platforms.sim.ordering import Timeline
from omnihal.platforms.sim.state import HOST, state
from omnihal.platforms.sim.tape import replay_call, run_and_copy
from omnihal.platforms.sim.violation import Rule, violation

_MOVES = ("_to_copy", "clone")


class HostOp:
    """Reads the op's schema once, so that a call looks only at the arguments that can be tensors."""

    def __init__(self, op: Any) -> None:
        self._op, self._run = op, private.entry_point(op)
        self._name = name = private.base_name(op)
        arguments = private.arguments(op)
        tensors = [(place, a) for place, a in enumerate(arguments) if "Tensor" in a.type]
        self._positional = [(place, a) for place, a in tensors if not a.keyword_only]
        self._keyword = [a for _, a in tensors if a.keyword_only]
        self._generator = next((place for place, a in enumerate(arguments) if a.name == "generator"), None)
        self._takes_numbers = private.takes_numbers_as_tensors(name)
        self._open_wait = host_trips.open_wait(name, op)
        self._hidden_trip = host_trips.hidden_trip(name) if state.rules.host_trips != "off" else None
        self._is_product = name in tf32.PRODUCTS
        self._refusal = state.rules.refusals.get(name)
        self._lacks_bfloat16 = not state.rules.bfloat16 and name not in _MOVES

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with state.lock, private.below_autograd():
            timeline = state.thread.timeline
            wait = self._check(timeline, args, kwargs)
            written: list[tuple[Tensor, Tensor]] = []
            host_args = list(args)
            for place, argument in self._positional:
                if place < len(args):
                    host_args[place] = self._to_host(timeline, args[place], argument, written, args)
            if kwargs:
                for argument in self._keyword:
                    if argument.name in kwargs:
                        kwargs[argument.name] = self._to_host(
                            timeline, kwargs[argument.name], argument, written, args
                        )
                if "device" in kwargs:
                    kwargs["device"] = HOST
            if self._generator is not None:
                if self._generator < len(args):
                    host_args[self._generator] = checked_generator(timeline, args[self._generator])
                else:
                    kwargs["generator"] = checked_generator(timeline, kwargs.get("generator"))

            outputs: list[Tensor | None] = []
            capture, rounds = captures.get(timeline), self._is_product and state.rules.tf32()
            run = functools.partial(tf32.run_rounded, self._run) if rounds else self._run
            on_host = self._run_for_shapes(host_args, kwargs) if capture else run(*host_args, **kwargs)
            result = _to_device(timeline, on_host, written, outputs)
            for tensor, alias in written:
                if tensor.shape != alias.shape:  # The op has resized an `out=` tensor.
                    grown, target = produce(timeline, alias)
                    tensor.set_(grown)  # type: ignore[call-overload]
                    alias.set_(target)  # type: ignore[call-overload]
            if capture and rounds:
                capture.tape.append(functools.partial(run_and_copy, run, host_args, kwargs, outputs))
            elif capture:
                capture.tape.append(replay_call(self._op, host_args, kwargs, outputs))
            if wait:
                waits.learn(timeline.mark())
            return result

    def _check(self, timeline: Timeline, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Gives what makes the host wait in this call, if anything does."""
        if self._refusal and (reason := self._refusal(*args, **kwargs)):
            raise violation(Rule.REFUSED, f"{self._name} {reason}")
        wait = self._hidden_trip and self._hidden_trip(*args, **kwargs)
        if wait and state.rules.host_trips == "refuse" and timeline not in captures:
            raise violation(Rule.HOST_TRIP, f"{wait} goes through the host on some devices")
        wait = wait or (self._open_wait and self._open_wait(*args, **kwargs))
        if wait:
            waits.check_wait(wait, timeline)
        return wait

    def _to_host(
        self,
        timeline: Timeline,
        value: Any,
        argument: private.Argument,
        written: list[tuple[Tensor, Tensor]],
        args: tuple[Any, ...],
    ) -> Any:
        if not isinstance(value, Tensor):
            if isinstance(value, list | tuple):
                return [self._to_host(timeline, item, argument, written, args) for item in value]
            if value is None or self._takes_numbers:
                return value
            # The dispatcher unwraps a number that torch had wrapped as a tensor.
            peer = next(arg for arg in args if isinstance(arg, Tensor))
            return torch.scalar_tensor(value, dtype=torch.result_type(peer, value), device=HOST)
        if value.is_cpu:
            if argument.name == "indices" and self._name in host_trips.INDEXING:
                return value
            if value.dim() or argument.written:
                detail = f"{self._name} got a host tensor as `{argument.name}` beside {state.device} tensors"
                raise violation(Rule.MIXING, detail)
            return value.clone() if timeline in captures else value
        if self._lacks_bfloat16 and value.dtype is torch.bfloat16:
            raise violation(Rule.DTYPE, f"this architecture cannot compute {self._name} in bfloat16")
        if not argument.written:
            return use(timeline, value, False)
        # Growing an alias would move the memory from under the device storage.
        grows = argument.keyword_only and not value.numel()
        alias = (
            host_empty(value.shape, dtype=value.dtype, device=HOST) if grows else use(timeline, value, True)
        )
        written.append((value, alias))
        return alias

    def _run_for_shapes(self, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """A real capture reads no values, so an index that is still poison must not fail it."""
        try:
            return self._run(*args, **kwargs)
        except (IndexError, RuntimeError):
            spared = {place for place, argument in self._positional if argument.written}
            return self._run(*(a if i in spared else _harmless(a) for i, a in enumerate(args)), **kwargs)


def _harmless(value: Any) -> Any:
    if isinstance(value, list):
        return [_harmless(item) for item in value]
    is_index = isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64)
    return torch.zeros_like(value) if is_index else value


def _to_device(
    timeline: Timeline, result: Any, written: list[tuple[Tensor, Tensor]], outputs: list[Tensor | None]
) -> Any:
    if isinstance(result, Tensor):
        for tensor, alias in written:
            if result is alias:
                outputs.append(None)
                return tensor
        tensor, target = produce(timeline, result)
        outputs.append(target)
        return tensor
    if isinstance(result, tuple | list):
        return type(result)([_to_device(timeline, item, written, outputs) for item in result])
    return result
