"""Runs Triton kernels in the interpreter for the length of one call.

Triton's own switch, TRITON_INTERPRET, must be set before Triton is first imported and then holds for the
whole process. This one works at any time and leaves Triton able to compile afterwards. While a call runs,
no other thread may launch a compiled Triton kernel.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

_lock = threading.Lock()
_patch_tensor = interpreter._patch_lang_tensor


@functools.cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _launch(kernel: JITFunction, *arguments: Any, **keywords: Any) -> None:
    _interpreted(kernel.fn).run(*arguments, **keywords)


def _call(function: JITFunction, *arguments: Any, **keywords: Any) -> Any:
    return _interpreted(function.fn).rewrite()(*arguments, **keywords)


def _patch_tensor_for_numpy(tensor: type, scope: Any) -> None:
    """Triton 3.6 calls `int` on a one-element array for a loop bound, which NumPy 2.4 refuses."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def interpret(run: Callable[..., Tensor], *arguments: Any) -> Tensor:
    # Masked lanes overflow and divide by zero as they do on a device, where nothing warns.
    with _lock, np.errstate(all="ignore"), ExitStack() as stack:
        stack.enter_context(patch.object(JITFunction, "run", _launch))
        stack.enter_context(patch.object(JITFunction, "__call__", _call))
        stack.enter_context(patch.object(interpreter, "_patch_lang_tensor", _patch_tensor_for_numpy))
        # A launch redirects `triton.language` only, and functions such as `sum` use the module beneath it.
        stack.callback(interpreter._patch_lang(tl.sum.fn).restore)
        return run(*arguments)
