"""Whatever has been public stays so. `public_surface.txt` lists it, one fact a line."""

import dataclasses
import enum
import inspect
import os
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import typer
from fastapi import FastAPI

import forkpoint
from forkpoint.cli.main_command import app as command_line
from forkpoint.web import api_read, api_runs, api_write, pages

RECORD = Path(__file__).with_name("public_surface.txt")
PUBLIC = re.compile(
    r"forkpoint\.(channels\..*|checkpoint\..*|graph(\.state|\.message|\.drawing)?|timeline|workers"
    r"|(pregel|managed)\.\w+"
    r"|prebuilt\.[a-z]\w*"
    r"|cache\.(base|memory|sqlite|postgres)"
    r"|store\.(base|memory|sqlite|postgres)(\.\w+)?"
    r"|(?!(__main__|active_task|applications|compat|checkpoint|cli|codec|demo|engine|importer|interop|storage|stream_parts|web)$)\w+)"
)


def public_modules():
    found = pkgutil.walk_packages(forkpoint.__path__, "forkpoint.")
    return [import_module(module.name) for module in found if PUBLIC.fullmatch(module.name)]


def parameters(name, function):
    if isinstance(function, enum.EnumType):  # Its signature is Python's, and varies with that.
        return
    try:
        signature = inspect.signature(function)
    except ValueError:
        return
    own = [p for p in signature.parameters.values() if p.name != "self"]
    for position, parameter in enumerate(own):
        if parameter.kind is parameter.VAR_KEYWORD:
            # The keywords of `**name: Unpack[Settings]` are those of that TypedDict.
            for settings in re.findall(r"Unpack\[(?:[\w.]+\.)?(\w+)\]", str(parameter.annotation)):
                defined = function.__init__ if inspect.isclass(function) else function
                keys = defined.__globals__[settings].__annotations__
                yield from (f"{name}({key}=)" for key in keys)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}({parameter.name}=)"
        else:
            yield f"{name}({position}: {parameter.name})"


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("forkpoint")]
    yield from (
        f"{name} < {base.__name__}"
        for base in cls.__mro__[1:-1]
        if issubclass(cls, Exception) and base.__name__[0] != "_"
    )
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in sorted({*fields, *(key for base in ours for key in vars(base))}):
        if not member.startswith("_"):
            yield f"{name}.{member}"
            if inspect.isroutine(value := getattr(cls, member, None)):
                yield from parameters(f"{name}.{member}", value)


def python_api():
    described = set()
    for module in public_modules():
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}:{name}"
            is_ours = getattr(value, "__module__", "").startswith("forkpoint")
            if (
                not is_ours
                or not (inspect.isclass(value) or inspect.isfunction(value))
                or value in described
            ):
                continue
            described.add(value)
            label = f"{module.__name__}:{name}"
            if not (dataclasses.is_dataclass(value) and "timeline" in module.__name__):
                yield from parameters(label, value)
            if inspect.isclass(value):
                yield from members(label, value)


def commands(group=None, words="$ forkpoint"):
    for name, command in (group or typer.main.get_command(command_line)).commands.items():
        yield f"{words} {name}"
        yield from (f"{words} {name} {flag}" for p in command.params for flag in p.opts)
        if hasattr(command, "commands"):
            yield from commands(command, f"{words} {name}")


def routes():
    application = FastAPI()
    for module in (pages, api_read, api_runs, api_write):
        application.include_router(module.router, include_in_schema=True)
    for path, methods in application.openapi()["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            yield from (
                f"{method.upper()} {path} ?{p['name']}" for p in operation.get("parameters", ())
            )


def test_the_public_surface_only_grows():
    now = {*python_api(), *commands(), *routes()}
    recorded = set(RECORD.read_text().splitlines())
    assert not sorted(recorded - now), "Programs may rely on these."
    if os.environ.get("UPDATE_SURFACE"):
        RECORD.write_text("".join(f"{line}\n" for line in sorted(now)))
    else:
        assert not sorted(now - recorded), "If these are meant to be public, set UPDATE_SURFACE=1."


def is_defined_here(value):
    return (getattr(value, "__module__", None) or "").startswith("forkpoint")


def has_docstring(value):
    # Dataclasses and named tuples make one up from their signature.
    text = value.__doc__ or ""
    return bool(text) and not text.startswith(f"{getattr(value, '__name__', '')}(")


def undocumented(name, value):
    if not is_defined_here(value):
        return
    if (inspect.isclass(value) or inspect.isfunction(value)) and not has_docstring(value):
        yield name
    for member in dir(value) if inspect.isclass(value) else ():
        method = getattr(value, member, None)
        is_ours = inspect.isroutine(method) and is_defined_here(method)
        # The store contract's tests have sentences for names, and a field's default is no method.
        is_method = is_ours and method.__name__ == member and not member.startswith(("_", "test_"))
        if is_method and not inspect.getdoc(method):
            yield f"{name}.{member}"


def test_everything_public_has_a_docstring():
    missing = [
        found
        for module in public_modules()
        for name in module.__all__
        for found in undocumented(f"{module.__name__}:{name}", getattr(module, name))
    ]
    assert not missing, "\n".join(missing)
