"""The Python values that a function can reach, remembered so that its trial calls can be undone."""

import functools
import inspect
import sys
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor


class PythonState:
    """Follows containers, attributes, closures and the globals that the function's own module uses.

    It stops at modules, classes and the standard library's objects, such as queues and loggers.
    """

    def __init__(self, function: Callable[..., Any], inputs: object) -> None:
        self._globals = getattr(inspect.unwrap(function), "__globals__", None)
        self._undo: list[Callable[[], None]] = []
        seen: dict[int, object] = {}
        waiting = [function, inputs]
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen[id(value)] = value
                waiting += self._remember(value)

    def restore(self) -> None:
        for undo in self._undo:
            undo()

    def _remember(self, value: Any) -> Iterable[object]:
        """Gives the values inside."""
        if isinstance(value, dict):
            self._undo.append(functools.partial(_restore_dict, value, items := dict(value)))
            return items.values()
        if isinstance(value, list | deque):
            self._undo.append(functools.partial(_restore_list, value, elements := list(value)))
            return elements
        if isinstance(value, tuple):
            return value
        if isinstance(value, CellType):
            with suppress(ValueError):  # The variable has no value yet.
                self._undo.append(functools.partial(setattr, value, "cell_contents", value.cell_contents))
                return [value.cell_contents]
        if isinstance(value, FunctionType):
            return [value.__closure__, value.__defaults__, *self._remember_globals(value)]
        if isinstance(value, MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, value.args, value.keywords
        return [vars(value)] if _has_own_attributes(value) else ()

    def _remember_globals(self, function: FunctionType) -> Iterable[object]:
        names = function.__globals__
        if names is not self._globals:
            return ()
        used = {name: names[name] for name in function.__code__.co_names if name in names}
        self._undo.append(functools.partial(names.update, used))
        return used.values()


def _has_own_attributes(value: object) -> bool:
    if isinstance(value, type | ModuleType | Tensor) or not hasattr(value, "__dict__"):
        return False
    package = type(value).__module__.partition(".")[0]
    return isinstance(value, SimpleNamespace) or package not in sys.stdlib_module_names


def _differ(now: Iterable[object], before: Iterable[object]) -> bool:
    return list(map(id, now)) != list(map(id, before))


def _restore_dict(value: dict[Any, Any], items: dict[Any, Any]) -> None:
    if _differ([*value, *value.values()], [*items, *items.values()]):
        value.clear()
        value.update(items)


def _restore_list(value: list[Any] | deque[Any], elements: list[Any]) -> None:
    if _differ(value, elements):
        value.clear()
        value.extend(elements)
