"""Finds, in a syntax tree, what only `platforms/` may do."""

import ast
import re
from collections.abc import Iterator

from ci.boundary.aliases import Aliases, member
from ci.boundary.violation import Violation

_GRAPH_OWNER = "runtime/execution/graph_registry.py"

_TORCH_DEVICES = "cuda|musa|mps|xpu|npu|mlu|hpu|xla|mtia"
_ACCELERATORS = f"{_TORCH_DEVICES}|rocm|hip|privateuseone|sim|interpreter"
_ACCELERATOR_NAME = re.compile(rf"({_ACCELERATORS})(:\d*)?", re.IGNORECASE)
_PLATFORM_NAME = re.compile(rf"(cpu|generic|{_ACCELERATORS})(:\d*)?", re.IGNORECASE)

# Dotted names, with everything under them.
_IMPORTED = {
    "vendor": (
        r"triton|flash_attn\w*|flashinfer|xformers|mate|torch_\w+|torchada|cuda|cupy|pycuda|nvidia|py[nm]\w+ml"
        r"|amdsmi|mlx|habana_frameworks|intel_extension_for_pytorch"
        rf"|torch\.({_TORCH_DEVICES}|cpu|backends|accelerator|get_device_module|_C|\*)"
        r"|torch\.(version\.(cuda|hip|musa)|nn\.attention|set_float32_matmul_precision)"
        r"|omnihal\.platforms\.(devices|sim|triton)"
    ),
    "stream": r"torch\.(Stream|Event)",
    "graph": r"torch\.(Graph|compiler\.cudagraph_mark_step_begin)",
    "grad-mode": (
        r"torch\.(no_grad|enable_grad|inference_mode|set_grad_enabled|is_grad_enabled"
        r"|is_inference_mode_enabled|autograd)"
    ),
    "float64": r"torch\.(float64|double|complex128|cdouble|DoubleTensor)",
}

# Members, whatever they are members of.
_MEMBERS = {
    "vendor": _TORCH_DEVICES,
    "device-type": rf"is_(cpu|{_TORCH_DEVICES})|device_type",
    "pinning": "pin_memory|is_pinned",
    "stream": "record_stream|wait_stream|wait_event|record_event",
    "graph": "capture_begin|capture_end|make_graphed_callables",
    "float64": "double|cdouble",
}

_KEYWORDS = {"pin_memory": "pinning", "non_blocking": "stream"}


def hardware_uses(path: str, source: str) -> Iterator[Violation]:
    tree = ast.parse(source, path)
    rules = _Rules(Aliases(path, tree), owns_graphs=path == _GRAPH_OWNER)
    reported = set()
    for node in ast.walk(tree):
        if not isinstance(node, ast.stmt | ast.expr | ast.pattern):
            continue
        for rule in rules.broken_by(node):
            if (node.lineno, rule) not in reported:  # The walk meets the outermost expression first.
                reported.add((node.lineno, rule))
                yield Violation(path, node.lineno, rule, ast.unparse(node).split("\n")[0])


class _Rules:
    def __init__(self, aliases: Aliases, owns_graphs: bool) -> None:
        self._aliases, self._owns_graphs = aliases, owns_graphs

    def broken_by(self, node: ast.AST) -> Iterator[str]:
        names = set(self._aliases.imports(node))
        if access := member(node):
            owners = self._aliases.dotted(access[0])
            names.update(f"{owner}.{access[1]}" for owner in owners)
            if not any(owner.split(".")[0] == "numpy" for owner in owners):
                yield from self._member(*access)
        for rule, pattern in _IMPORTED.items():
            if any(re.match(rf"({pattern})(\.|$)", name) for name in names):
                yield rule
        if isinstance(node, ast.Call):
            yield from self._call(node)
        if self._compares_platform(node):
            yield "platform-name"

    def _member(self, owner: ast.expr, name: str) -> Iterator[str]:
        yield from (rule for rule, pattern in _MEMBERS.items() if re.fullmatch(pattern, name))
        if name == "type" and self._is_a("device", owner):
            yield "device-type"
        if name == "capture" and not self._owns_graphs and self._is_a("platform", owner):
            yield "graph"

    def _call(self, call: ast.Call) -> Iterator[str]:
        keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
        for spread in (keyword.value for keyword in call.keywords if not keyword.arg):
            keywords |= dict.fromkeys(self._strings(spread), spread)
        yield from (rule for keyword, rule in _KEYWORDS.items() if keyword in keywords)
        called = self._aliases.dotted(call.func)
        method = access[1] if (access := member(call.func)) else ""
        # The registry's own `capture` takes the work. The platform's takes nothing.
        if method == "capture" and not (call.args or call.keywords or self._owns_graphs):
            yield "graph"
        positional = (
            call.args if method == "to" or called & {"torch.device", "torch.set_default_device"} else []
        )
        devices = [*positional, *(value for name, value in keywords.items() if name == "device")]
        if any(_ACCELERATOR_NAME.fullmatch(text) for device in devices for text in self._strings(device)):
            yield "platform-name"
        # To torch, Python's float is float64.
        of_torch = method == "to" or method.startswith("new_") or any(n.startswith("torch.") for n in called)
        dtypes = [*positional, *(value for name, value in keywords.items() if name == "dtype")]
        if of_torch and any(isinstance(dtype, ast.Name) and dtype.id == "float" for dtype in dtypes):
            yield "float64"

    def _compares_platform(self, node: ast.AST) -> bool:
        match node:
            case ast.Compare(left, _, comparators):
                sides = [left, *comparators]
            case ast.MatchValue(side) | ast.Match(side) | ast.Subscript(slice=side, ctx=ast.Load()):
                sides = [side]
            case ast.Call(ast.Attribute(owner, "startswith" | "endswith"), [side, *_]):
                sides = [owner, side]
            case ast.Call(ast.Attribute(_, "get"), [side, *_]):
                sides = [side]
            case _:
                return False
        return any(map(self._is_platform_name, sides))

    def _is_platform_name(self, node: ast.expr) -> bool:
        for access in filter(None, map(member, self._aliases.meanings(node))):
            if access[1] == "name" and (self._is_a("platform", access[0]) or self._is_a("info", access[0])):
                return True
        return any(map(_PLATFORM_NAME.fullmatch, self._strings(node)))

    def _is_a(self, kind: str, node: ast.expr) -> bool:
        """Judged by how it is named, made or annotated: `x.device`, `torch.device(...)`, `p: Platform`."""
        for meaning in self._aliases.meanings(node):
            named = meaning.func if isinstance(meaning, ast.Call) and not member(meaning) else meaning
            name = access[1] if (access := member(named)) else named.id if isinstance(named, ast.Name) else ""
            if name.lower().endswith(kind):
                return True
        return False

    def _strings(self, node: ast.expr, depth: int = 3) -> Iterator[str]:
        """The literals that an expression is, holds, or is made from."""
        for meaning in self._aliases.meanings(node):
            parts: list[ast.expr] = []
            match meaning:
                case ast.Constant(str(text)):
                    yield text
                case ast.Tuple(items) | ast.List(items) | ast.Set(items) | ast.JoinedStr(items):
                    parts = items
                case ast.Dict(keys):
                    parts = [key for key in keys if key]
                case ast.Call(ast.Name("frozenset" | "set" | "tuple" | "list"), items):
                    parts = items
                case ast.Call(function, items) if "torch.device" in self._aliases.dotted(function):
                    parts = items
            for part in parts if depth else ():
                yield from self._strings(part, depth - 1)
