"""Every use of torch's private interfaces, so that a new torch can break only this file."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.utils._device
from torch import Tensor, UntypedStorage
from torch.utils import backend_registration

_C: Any = torch._C
_CPU_KEYS = _C.DispatchKeySet(_C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed

DEVICE_TYPE_NUMBER = int(_C._autograd.DeviceType.PrivateUse1)

below_autograd: Callable[[], AbstractContextManager[None]] = _C._AutoDispatchBelowADInplaceOrView
"""Inside it torch tracks no versions, so the simulator may write to inference tensors in any mode."""
negated_view: Callable[[Tensor], Tensor] = torch._neg_view


class Argument(NamedTuple):
    name: str
    type: str
    written: bool
    keyword_only: bool


def take_slot(name: str, module: ModuleType) -> None:
    backend_registration._setup_privateuseone_for_python_backend(name, backend_module=module)  # type: ignore[attr-defined]


def device_tensor(host: Tensor, device: torch.device) -> tuple[Tensor, UntypedStorage]:
    """A device tensor at a host tensor's address. It does not keep that memory alive."""
    memory = host.untyped_storage()
    storage = _C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    tensor = _C._acc.create_empty_tensor((0,), host.dtype)
    _set_storage(_CPU_KEYS, tensor, storage, host.storage_offset(), [*host.shape], host.stride())
    return tensor, storage


def cpu_kernel(op: Any) -> Callable[..., Any]:
    """The op's CPU kernel, for device tensors. Safe only where it touches no element."""
    redispatch = op._handle.redispatch_boxed
    return lambda *args, **kwargs: redispatch(_CPU_KEYS, *args, **kwargs)


def entry_point(op: Any) -> Callable[..., Any]:
    """Calls the op without the Python frame that calling the overload adds."""
    return op._op


def binding(name: str) -> Callable[..., Any]:
    """torch's own function of that name, whatever wraps `torch.<name>`."""
    return getattr(_C._VariableFunctions, name)


def registered_ops(namespace: str) -> Iterator[str]:
    """Each overload, as `add.Tensor`."""
    for name in _C._dispatch_get_all_op_names():
        if name.startswith(f"{namespace}::"):
            yield name.partition("::")[2]


def find_op(namespace: str, name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


def has_kernel(namespace: str, name: str, key: str) -> bool:
    return bool(_C._dispatch_has_kernel_for_dispatch_key(f"{namespace}::{name}", key))


def base_name(op: Any) -> str:
    """`add` for `aten::add.Tensor`. Other namespaces stay in the name."""
    return str(op._schema.name).removeprefix("aten::")


def arguments(op: Any) -> list[Argument]:
    return [
        Argument(a.name, str(a.type), a.alias_info is not None and a.alias_info.is_write, a.kwarg_only)
        for a in op._schema.arguments
    ]


def takes_numbers_as_tensors(name: str) -> bool:
    return bool(_C._should_allow_numbers_as_tensors(name))


def generator_identity(generator: Any) -> int:
    """The dispatcher hands a kernel a new Python object for the same generator."""
    return int(generator._cdata)


def prepare_to_wrap_factories() -> None:
    """`with torch.device(...)` lists the factories once, and must list torch's own and not the wrappers."""
    torch.utils._device._device_constructors()


def keep_scriptable(wrapper: Callable[..., Any], name: str) -> None:
    torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")


def wait_for_collective(work: Any) -> None:
    _C._distributed_c10d.Work.unbox(work).wait()


def skipped_collective(op: Any, outputs: Any) -> Any:
    """What the op returns, with work that has already finished."""
    done: torch.futures.Future[Any] = torch.futures.Future()
    done.set_result([])
    work = _C._distributed_c10d._create_work_from_future(done).boxed()
    return (None, work, (outputs, work))[len(op._schema.returns)]


def add_hooks(module: ModuleType) -> None:
    """What torch expects of a device module beyond its public names."""
    vars(module)["_is_in_bad_fork"] = lambda: False
