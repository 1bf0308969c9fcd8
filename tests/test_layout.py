"""The rules of docs/architecture.md that import-linter does not hold."""

import ast
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import forkpoint


def test_no_modules_import_each_other_in_a_circle():
    graph = grimp.build_graph("forkpoint", cache_dir=None)  # It counts typing and lazy imports.
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)


def test_no_two_classes_share_a_name():
    trees = (ast.parse(file.read_text()) for file in Path(forkpoint.__path__[0]).rglob("*.py"))
    names = Counter(n.name for tree in trees for n in tree.body if isinstance(n, ast.ClassDef))
    # LangGraph's names for the stores of items, which were released for those of threads too.
    shared = {"PostgresStore": 2, "SqliteStore": 2}
    assert {name: count for name, count in names.items() if count > 1} == shared
