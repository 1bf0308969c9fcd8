"""Which names, attributes and arguments of LangGraph a project's code uses.

An expression stands for a dotted name, for a builder, a graph or a saver, or for nothing known.
That is followed through imports, assignments, annotations and returns, also from file to file. An
object that reaches its user in another way, such as an unannotated parameter, is not followed.
"""

from __future__ import annotations

import ast
from collections import ChainMap, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from forkpoint.cli.check import gaps, offered
from forkpoint.cli.check.gaps import WayRound
from forkpoint.cli.check.offered import BUILDER, GRAPH, SAVER
from forkpoint.cli.check.sources import SourceFile

_MOST_PASSES = 6
_PREFIX = "langgraph."
_IMPORTERS = {"__import__", "import_module", "importorskip", "patch"}
_KINDS = {
    **dict.fromkeys(("StateGraph", "MessageGraph"), BUILDER),
    **dict.fromkeys(("CompiledStateGraph", "Pregel", "create_react_agent"), GRAPH),
}
_RETURNS_ITSELF = ("add_", "set_", "copy", "validate", "with_config", "__enter__")


class SourceLine(NamedTuple):
    file: str
    cell: int | None
    line: int


class Meaning(NamedTuple):
    """Either a dotted `name` or an object's `kind`. A function has the kind of its result."""

    name: str = ""
    kind: str = ""


_UNKNOWN = Meaning()


class ProjectUsage:
    """What a whole project uses, and where."""

    def __init__(self, sources: Iterable[SourceFile], local_modules: set[str]) -> None:
        self.local_modules = local_modules
        self.shared: dict[str, Meaning] = {}
        """What the files define at their top level, by module and name, and as `self.name`."""
        self.names: defaultdict[str, set[SourceLine]] = defaultdict(set)
        """Every dotted name that comes from an import, whatever its library."""
        self.lacking: defaultdict[tuple[str, WayRound], set[SourceLine]] = defaultdict(set)
        """The attributes and arguments that we lack."""
        self.too_deep: set[str] = set()
        sources = list(sources)
        for _ in range(_MOST_PASSES):  # A file may use what a later one defines, or passes on.
            known = dict(self.shared)
            for source in sources:
                _FileReader(self, source).read()
            if known == self.shared:
                break


def _kind_made_by(name: str) -> str:
    if not name.startswith(_PREFIX):
        return ""
    last = name.removesuffix(".from_conn_string").rpartition(".")[2]
    return SAVER if last.endswith("Saver") else _KINDS.get(last, "")


def _is_in_module(name: str) -> bool:
    """Whether a name that is not defined may come from `from module import *`."""
    if not name.startswith(_PREFIX):
        return name == "langchain.agents.create_agent"
    module, _, member = name.removeprefix(_PREFIX).rpartition(".")
    return member in offered.exported(module) or f"{module}.{member}" in gaps.NAMES


class _FileReader(ast.NodeVisitor):
    """Visiting an expression notes what it uses, and returns its Meaning or None."""

    def __init__(self, usage: ProjectUsage, source: SourceFile) -> None:
        self._usage, self._source = usage, source
        self._module = (
            source.path.parent.name if source.path.stem == "__init__" else source.path.stem
        )
        self._scope: ChainMap[str, Meaning] = ChainMap()
        self._starred: list[str] = []
        self._returned = _UNKNOWN
        self._cell: int | None = None

    def read(self) -> None:
        for self._cell, tree in self._source.parts:  # noqa: B020
            for statement in tree.body:
                try:
                    self.visit(statement)
                except RecursionError:
                    self._usage.too_deep.add(str(self._source.path))
                    self._scope = ChainMap(self._scope.maps[-1])
        for name, meaning in self._scope.items():
            if meaning.kind or meaning.name.startswith("langgraph"):
                self._usage.shared[f"{self._module}.{name}"] = meaning

    def _here(self, node: ast.AST) -> SourceLine:
        return SourceLine(str(self._source.path), self._cell, getattr(node, "lineno", 1))

    def _lack(self, what: str, way: WayRound, node: ast.AST) -> None:
        self._usage.lacking[what, way].add(self._here(node))

    def _meaning(self, node: ast.AST | None) -> Meaning:
        return (node and self.visit(node)) or _UNKNOWN

    def _named(self, name: str, node: ast.AST) -> Meaning:
        if name.partition(".")[0] in self._usage.local_modules or name.startswith("."):
            return self._usage.shared.get(".".join(name.split(".")[-2:]), Meaning(name))
        self._usage.names[name].add(self._here(node))
        return Meaning(name)

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            self._named(alias.name, alias)
            bound = alias.name if alias.asname else alias.name.partition(".")[0]
            self._scope[alias.asname or bound] = Meaning(bound)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        module = "." * node.level + (node.module or self._source.path.parent.name)
        for alias in node.names:
            if alias.name == "*":
                self._starred.append(module)
                self._named(module, alias)
            else:
                meaning = self._named(f"{module}.{alias.name}", alias)
                self._scope[alias.asname or alias.name] = meaning

    def visit_Name(self, node: ast.Name) -> Meaning | None:
        if (found := self._scope.get(node.id)) is not None:
            return found
        for module in self._starred:
            name = f"{module}.{node.id}"
            if _is_in_module(name):
                return self._named(name, node)
            if shared := self._usage.shared.get(".".join(name.split(".")[-2:])):
                return shared
        return self._usage.shared.get(f"{self._module}.{node.id}")

    def visit_Attribute(self, node: ast.Attribute) -> Meaning | None:
        return self._attribute(self._meaning(node.value), node)

    def _attribute(self, owner: Meaning, node: ast.Attribute) -> Meaning | None:
        if owner.name:
            return self._named(f"{owner.name}.{node.attr}", node)
        if not owner.kind:
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            return self._usage.shared.get(f"{self._module}.self.{node.attr}") if is_own else None
        what = f"{owner.kind}.{node.attr}"
        if what in gaps.ATTRIBUTES and not offered.has_attribute(owner.kind, node.attr):
            self._lack(what, gaps.ATTRIBUTES[what], node)
        inner = {"checkpointer": SAVER, "builder": BUILDER}.get(node.attr, "")
        return Meaning(kind=inner if owner.kind == GRAPH else "")

    def visit_Subscript(self, node: ast.Subscript) -> Meaning | None:
        owner = self._meaning(node.value)
        self.visit(node.slice)
        return owner if owner.name else None  # As in StateGraph[State].

    def visit_Await(self, node: ast.Await) -> Meaning:
        return self._meaning(node.value)

    def visit_Call(self, node: ast.Call) -> Meaning | None:
        owner, method = _UNKNOWN, ""
        if isinstance(node.func, ast.Attribute):
            owner, method = self._meaning(node.func.value), node.func.attr
            called = self._attribute(owner, node.func) or _UNKNOWN
        else:
            called = self._meaning(node.func)
        for part in (*node.args, *node.keywords):
            self.visit(part)
        last = method or called.name.rpartition(".")[2] or getattr(node.func, "id", "")
        if last in _IMPORTERS and node.args and isinstance(text := node.args[0], ast.Constant):
            is_name = all(part.isidentifier() for part in str(text.value).split("."))
            return self._named(str(text.value), node) if is_name else None
        if called.name.startswith(_PREFIX):
            self._check_call(called.name.removeprefix(_PREFIX), node)
            return Meaning(kind=_kind_made_by(called.name))
        if owner.kind:
            self._check_call(f"{owner.kind}.{method}", node)
            if (owner.kind, method) == (BUILDER, "compile"):
                return Meaning(kind=GRAPH)
            return owner if method.startswith(_RETURNS_ITSELF) else None
        if method in ("add_node", "set_node_defaults"):  # With these arguments, it is a builder.
            self._check_call(f"{BUILDER}.{method}", node)
        return Meaning(kind=called.kind)

    def _check_call(self, function: str, node: ast.Call) -> None:
        if function.endswith(".Pregel"):
            self._lack("Pregel()", gaps.BUILT_BY_HAND, node)
        if "." in function and function.partition(".")[0] not in (BUILDER, GRAPH, SAVER):
            if not offered.has_name(offered.public_part(function)):
                return  # The name itself is reported.
            label = function[offered.public_part(function).rfind(".") + 1 :]
        else:
            label = function
        for keyword in node.keywords:
            name, given = keyword.arg or "", keyword.value
            value = given.value if isinstance(given, ast.Constant) else given
            if name in gaps.ARGUMENTS and value is not None and not offered.takes(function, name):
                self._lack(f"{label}({name}=)", gaps.ARGUMENTS[name], keyword)
            elif (label, name, value) == (f"{GRAPH}.astream_events", "version", "v3"):
                self._lack(f'{label}(version="v3")', gaps.EVENTS_V3, keyword)

    def _bind(self, target: ast.AST | None, meaning: Meaning) -> None:
        if isinstance(target, ast.Name):
            self._scope[target.id] = meaning
        elif target is not None:
            self.visit(target)
            is_own = isinstance(target, ast.Attribute) and getattr(target.value, "id", "") == "self"
            if is_own and meaning.kind:
                self._usage.shared[f"{self._module}.{ast.unparse(target)}"] = meaning

    def visit_Assign(self, node: ast.Assign) -> None:
        meaning = self._meaning(node.value)
        for target in node.targets:
            # `StateGraph = None` in an `except` clause does not undo the import.
            if not (isinstance(node.value, ast.Constant) and isinstance(target, ast.Name)):
                self._bind(target, meaning)

    def _annotated(self, annotation: ast.expr | None) -> Meaning:
        """What an annotation says of a value. It may be in a union, or in `Optional[]`."""
        if isinstance(annotation, ast.BinOp):
            return max(self._annotated(annotation.left), self._annotated(annotation.right))
        if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value).endswith(
            "Optional"
        ):
            return self._annotated(annotation.slice)
        return Meaning(kind=_kind_made_by(self._meaning(annotation).name))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        self._bind(node.target, max(self._meaning(node.value), self._annotated(node.annotation)))

    def visit_NamedExpr(self, node: ast.NamedExpr) -> Meaning:
        self._bind(node.target, meaning := self._meaning(node.value))
        return meaning

    def visit_withitem(self, node: ast.withitem) -> None:
        self._bind(node.optional_vars, self._meaning(node.context_expr))

    def visit_For(self, node: ast.For | ast.AsyncFor) -> None:
        self._bind(node.target, _UNKNOWN)
        self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> None:
        self._returned = max(self._returned, Meaning(kind=self._meaning(node.value).kind))

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        decorators = [self._meaning(getattr(d, "func", d)).name for d in node.decorator_list]
        for part in (*node.decorator_list, *node.args.defaults, *node.args.kw_defaults):
            self._meaning(part)
        parameters = (*node.args.posonlyargs, *node.args.args, *node.args.kwonlyargs)
        own = {parameter.arg: self._annotated(parameter.annotation) for parameter in parameters}
        outer = self._scope, self._returned
        self._scope, self._returned = self._scope.new_child(own), self._annotated(node.returns)
        for statement in node.body:
            self.visit(statement)
        result, (self._scope, self._returned) = self._returned, outer
        is_entrypoint = "langgraph.func.entrypoint" in decorators
        self._scope[node.name] = Meaning(kind=GRAPH) if is_entrypoint else result
        if result.kind and "self" in own:
            self._usage.shared[f"{self._module}.self.{node.name}"] = result

    visit_AsyncFunctionDef = visit_FunctionDef  # noqa: N815
    visit_AsyncFor = visit_For  # noqa: N815

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        methods = {getattr(statement, "name", "") for statement in node.body}
        for base in node.bases:
            if _kind_made_by(self._meaning(base).name) == SAVER and methods & {"put", "aput"}:
                self._lack(f"A subclass of {SAVER} with put()", gaps.SUBCLASSED_SAVER, node)
        outer, self._scope = self._scope, self._scope.new_child()
        for part in (*node.decorator_list, *node.body):
            self.visit(part)
        self._scope = outer
        self._scope[node.name] = _UNKNOWN
