"""What the expressions of one module may stand for, through its imports and assignments."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import PurePosixPath


def member(node: ast.AST) -> tuple[ast.expr, str] | None:
    """The owner and the name in `owner.name`, or in `getattr(owner, "name")` and its like."""
    match node:
        case ast.Attribute(owner, name):
            return owner, name
        case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]):
            return owner, name
    return None


class Aliases:
    """Scopes are ignored: a name stands for everything that the module binds it to anywhere."""

    def __init__(self, path: str, tree: ast.Module) -> None:
        folders = PurePosixPath(path).parent.parts
        self._package = ".".join(folders if folders[:1] == ("omnihal",) else ("omnihal", *folders))
        self._imported: dict[str, set[str]] = defaultdict(set)
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        for node in ast.walk(tree):
            self._read(node)

    def _read(self, node: ast.AST) -> None:
        match node:
            case ast.Import(names):
                for alias in names:
                    top = alias.name.split(".")[0]
                    self._imported[alias.asname or top].add(alias.name if alias.asname else top)
            case ast.ImportFrom(names=names):
                for alias, dotted in zip(names, self.imports(node), strict=True):
                    self._imported[alias.asname or alias.name].add(dotted)
            case ast.Assign(targets, value):
                for target in targets:
                    self._bind(target, value)
            case ast.NamedExpr(target, value):
                self._bind(target, value)
            case ast.AnnAssign(target, annotation, value):
                self._bind(target, annotation)
                if value:
                    self._bind(target, value)
            case ast.arg(name, ast.expr() as annotation):
                self._values[name].append(annotation)

    def _bind(self, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Tuple(targets), ast.Tuple(values):
                for pair in zip(targets, values, strict=False):
                    self._bind(*pair)
            case ast.Name() | ast.Attribute(), _:
                self._values[ast.unparse(target)].append(value)

    def imports(self, node: ast.AST) -> list[str]:
        """The dotted names that a statement or a call imports."""
        match node:
            case ast.Import(names):
                return [alias.name for alias in names]
            case ast.ImportFrom(module, names, level):
                base = resolve_name("." * level + (module or ""), self._package)
                return [f"{base}.{alias.name}" for alias in names]
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                called = {ast.unparse(function), *self._imported.get(ast.unparse(function), ())}
                if any(c.split(".")[-1] in ("import_module", "__import__", "find_spec") for c in called):
                    return [name]
            case ast.Subscript(ast.Attribute(ast.Name("sys"), "modules"), ast.Constant(str(name))):
                return [name]
        return []

    def meanings(self, node: ast.expr, seen: frozenset[str] = frozenset()) -> Iterator[ast.expr]:
        """The expression, and whatever is assigned to it or annotates it."""
        yield node
        parts: list[ast.expr] = []
        match node:
            case ast.Name() | ast.Attribute() if (text := ast.unparse(node)) not in seen:
                parts, seen = self._values.get(text, []), seen | {text}
            case ast.IfExp(_, first, second) | ast.BinOp(first, ast.BitOr(), second):
                parts = [first, second]
            case ast.BoolOp(_, values):
                parts = values
            case ast.NamedExpr(_, value):
                parts = [value]
        for part in parts:
            yield from self.meanings(part, seen)

    def dotted(self, node: ast.expr, depth: int = 6) -> set[str]:
        """The imported names that an expression may be: `t.cuda` is `torch.cuda` after `import torch as t`.

        `depth` ends the circle in `node = node.next`.
        """
        names: set[str] = set()
        for meaning in self.meanings(node):
            names.update(self.imports(meaning))
            if isinstance(meaning, ast.Name):
                names.update(self._imported.get(meaning.id, ()))
            elif depth and (access := member(meaning)):
                names.update(f"{owner}.{access[1]}" for owner in self.dotted(access[0], depth - 1))
        return names
