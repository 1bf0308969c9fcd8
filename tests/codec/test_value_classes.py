"""Finding a stored object's class, and coping with one that is unknown or has changed."""

import dataclasses
import enum
import subprocess
import sys
import textwrap
import types
from collections import namedtuple
from contextlib import suppress
from typing import Annotated, Any, TypedDict

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage

from forkpoint import errors, timeline, workers
from forkpoint.checkpoint import base
from forkpoint.codec import Classes, Mirror, freeze, pack, thaw, unpack
from forkpoint.errors import DamagedRecordError, StoredClassError, UnstorableValueError
from forkpoint.serialization import Placeholder, register_type


@pytest.fixture
def app(request, monkeypatch):
    """A loaded module with a name of its own, since registrations last as long as the process."""
    module = types.ModuleType(f"app_{abs(hash(request.node.nodeid))}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


def define(module, cls):
    cls.__module__, cls.__qualname__ = module.__name__, cls.__name__
    setattr(module, cls.__name__, cls)
    return cls


def as_dataclass(required, optional):
    defaults = [(name, Any, value) for name, value in optional.items()]
    return dataclasses.make_dataclass("Parcel", [*required, *defaults])


def as_model(required, optional):
    fields = dict.fromkeys(required, ...) | optional
    return pydantic.create_model("Parcel", **{name: (Any, value) for name, value in fields.items()})


def as_named_tuple(required, optional):
    return namedtuple("Parcel", [*required, *optional], defaults=optional.values())


every_style = pytest.mark.parametrize("style", [as_dataclass, as_model, as_named_tuple])


@every_style
def test_a_new_field_takes_its_default(app, style):
    image = freeze(define(app, style(["grams"], {}))(grams=750), "value")
    parcel = define(app, style(["grams"], {"fragile": False}))
    assert thaw(image, Classes()) == parcel(grams=750, fragile=False)


@every_style
@pytest.mark.parametrize(
    ("fields", "problem"), [(["weight"], "has the field 'grams'"), (["grams", "to"], "field 'to'")]
)
def test_a_lost_or_newly_required_field_is_an_error(app, style, fields, problem):
    image = freeze(define(app, style(["grams"], {}))(grams=750), "value")
    define(app, style(fields, {}))
    with pytest.raises(StoredClassError, match=f"Parcel .*{problem}.*upgrade="):
        thaw(image, Classes())


@every_style
def test_upgrade_converts_old_objects_and_leaves_new_ones(app, style):
    old = freeze(define(app, style(["grams"], {}))(grams=750), "value")
    parcel = define(app, style(["kilos"], {}))
    register_type(parcel, upgrade=lambda fields: {"kilos": fields["grams"] / 1000})
    new = freeze(parcel(kilos=2), "value")
    assert thaw([old, new], Classes()) == [parcel(kilos=0.75), parcel(kilos=2)]


def test_a_mirror_records_the_defaults_that_loading_added(app):
    image = freeze(define(app, as_dataclass(["grams"], {}))(750), "value")
    define(app, as_dataclass(["grams"], {"fragile": False}))
    mirror = Mirror("value")
    parcel = mirror.load(image, Classes())
    assert mirror.image is image
    assert thaw(mirror.capture(parcel), None).data == {"grams": 750, "fragile": False}


def test_an_enum_member_is_found_by_name_or_by_value(app):
    size = define(app, enum.Enum("Size", {"S": 1, "M": 2, "L": 3}))
    kept, lost = freeze([size.S, size.M], "value"), freeze(size.L, "value")
    size = define(app, enum.Enum("Size", {"S": 10, "MEDIUM": 2}))
    assert thaw(kept, Classes()) == [size.S, size.MEDIUM]
    with pytest.raises(StoredClassError, match="'L'"):
        thaw(lost, Classes())


def test_an_unknown_class_is_a_placeholder_that_can_be_stored_again(app):
    image = freeze({"p": define(app, as_model(["grams"], {"to": "x"}))(grams=[750])}, "value")
    del app.Parcel
    value = thaw(image, Classes())
    assert value["p"].name == f"{app.__name__}:Parcel"
    assert value["p"].data == {"grams": [750], "to": "x"}
    assert value == thaw(image, None)
    assert freeze(value, "value") == image
    with pytest.raises(StoredClassError, match=r"Parcel.*register_type"):
        Mirror("value").load(image, Classes())


def test_stored_names_neither_wake_a_module_nor_reach_another_kind_of_class(app):
    image, calls = freeze(define(app, as_dataclass(["grams"], {}))(750), "value"), []
    del app.Parcel
    app.__getattr__ = calls.append
    assert isinstance(thaw(image, Classes()), Placeholder)
    define(app, type("Parcel", (), {"__new__": lambda *args: calls.append(args)}))
    assert isinstance(thaw(image, Classes()), Placeholder)
    assert calls == []


def test_annotations_lead_to_classes_that_no_module_offers(app):
    parcel = define(app, as_dataclass(["grams"], {}))
    image = freeze(parcel(750), "value")
    del app.Parcel
    order = pydantic.create_model("Order", parcels=(dict[str, parcel | None], ...))
    batch = dataclasses.make_dataclass("Batch", [("broken", "Missing"), ("order", order)])

    class State(TypedDict):
        batches: Annotated[list[batch], max]

    assert thaw(image, Classes([State])) == parcel(750)


def test_a_local_class_is_read_by_the_process_that_wrote_it():
    @dataclasses.dataclass
    class Local:
        n: int

    assert thaw(freeze(Local(1), "value"), Classes()) == Local(1)


def test_a_moved_class_is_read_under_its_former_name(app):
    image = freeze(define(app, as_dataclass(["grams"], {}))(750), "value")
    del app.Parcel
    package = dataclasses.make_dataclass("Package", ["grams"])
    register_type(package, name=f"{app.__name__}.Parcel")
    assert thaw(image, Classes()) == package(750)
    with pytest.raises(ValueError, match="already registered"):
        register_type(dataclasses.make_dataclass("Other", []), name=f"{app.__name__}:Parcel")


def test_a_plain_class_is_stored_once_registered(app):
    money = define(app, type("Money", (), {}))
    cash = money()
    cash.cents = [5]
    with pytest.raises(UnstorableValueError):
        freeze(cash, "value")
    by_attributes = freeze(register_type(money) and cash, "value")

    def decode(cents):
        return types.SimpleNamespace(cents=cents)

    register_type(money, encode=lambda each: each.cents, decode=decode)
    mirror = Mirror("value")
    encoded = mirror.capture([cash])
    assert vars(thaw(by_attributes, Classes())) == {"cents": [5]}
    assert thaw(encoded, Classes()) == [decode([5])]
    assert thaw(encoded, None)[0].data == [5]
    cash.cents.append(6)
    assert thaw(mirror.capture([cash]), None)[0].data == [5, 6]


def test_failing_hooks_are_reported_as_such(app):
    money = define(app, type("Money", (), {"cents": 0}))
    with pytest.raises(TypeError, match="both encode and decode"):
        register_type(money, encode=str)
    register_type(money, encode=lambda each: each.cents, decode=lambda cents: 1 / cents)
    with pytest.raises(StoredClassError, match=r"decode .* ZeroDivisionError"):
        thaw(freeze(money(), "value"), Classes())
    cash = money()
    del money.cents
    with pytest.raises(UnstorableValueError, match=r"value\[0\] .* encode .* AttributeError"):
        freeze([cash], "value")


def python(folder, *arguments):
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


PARCEL_SCRIPT = """
import dataclasses, pathlib
from forkpoint.codec import Classes, freeze, pack, thaw, unpack

@dataclasses.dataclass
class Parcel:
    grams: int

def read(**options):
    return thaw(unpack(path.read_bytes()), Classes(), **options)

path = pathlib.Path("image")
is_stored = path.exists()
if is_stored:
    print({shown})
if not is_stored or {rewrites}:
    path.write_bytes(pack(freeze(Parcel(750), "value")))
"""


def test_a_script_and_the_same_file_imported_share_their_classes(tmp_path):
    (tmp_path / "shop").mkdir()
    source = PARCEL_SCRIPT.format(shown="read(strict=True) == Parcel(750)", rewrites=True)
    (tmp_path / "shop" / "orders.py").write_text(source)
    script, module = ["shop/orders.py"], ["-c", "import shop.orders"]
    runs = [python(tmp_path, *how) for how in (script, module, script, ["-m", "shop.orders"])]
    assert runs == ["", "True", "True", "True"]


def test_a_class_is_found_by_its_file_and_not_by_its_name_alone(tmp_path):
    source = PARCEL_SCRIPT.format(shown="type(read()).__name__", rewrites=False)
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "__init__.py").touch()
    (tmp_path / "shop" / "sibling.py").write_text("import orders")
    for file in ("shop/orders.py", "orders.py", "other.py"):
        (tmp_path / file).write_text(source)
    runs = [python(tmp_path, file) for file in ("shop/orders.py", "shop/sibling.py", "other.py")]
    assert runs == ["", "Parcel", "Placeholder"]
    (tmp_path / "image").unlink()
    assert [python(tmp_path, file) for file in ("orders.py", "other.py")] == ["", "Placeholder"]


def test_reading_without_classes_imports_no_package(tmp_path):
    value = [AIMessage("hi", id="m"), np.arange(2), pydantic.SecretStr("s")]
    (tmp_path / "image").write_bytes(pack(freeze(value, "value")))
    source = """
        import sys
        from forkpoint.codec import thaw, unpack
        print(thaw(unpack(open("image", "rb").read()), None)[0].data)
        print({"numpy", "pydantic", "langchain_core"} & set(sys.modules))
    """
    lines = python(tmp_path, "-c", textwrap.dedent(source)).splitlines()
    assert lines == ["{'content': 'hi', 'id': 'm'}", "set()"]


@dataclasses.dataclass
class Crate:
    content: Any


SOUND = pack(
    freeze(
        [AIMessage("a", id="1"), AIMessage(["b"], id="2"), Crate({1: {2}}), np.arange(2), range(3)],
        "value",
    )
)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(SOUND) - 1), st.integers(0, 2), st.binary(max_size=2))
def test_damaged_bytes_give_our_error_or_a_storable_value(at, cut, noise):
    with suppress(DamagedRecordError, StoredClassError):
        value = thaw(unpack(SOUND[:at] + noise + SOUND[at + cut :]), Classes())
        assert pack(freeze(value, "value"))


WRITTEN_BY_THE_FIRST_RELEASE = [
    (
        errors.StorageError,
        b"\x92\xc7%\x12forkpoint.storage.faults:StorageError\x81\xa8.content\x92\xc7\x00\x01\xa1x",
    ),
    (
        base.Span,
        (
            b"\x92\xc7\x1f\x0fforkpoint.storage.contract:Span\x84\xa4lane\x01\xa5f"
            b"irst\x00\xa4last\xcf\x7f\xff\xff\xff\xff\xff\xff\xff\xa5limit\xc0"
        ),
    ),
    (
        workers.UnknownRunError,
        (
            b"\x92\xc7)\x12forkpoint.workers.records:UnknownRunErro"
            b"r\x81\xa8.content\x92\xc7\x00\x01\xa1x"
        ),
    ),
    (
        workers.Step,
        (
            b"\x92\xc7\x1e\x0fforkpoint.workers.records:Step\x84\xa4step\x01\xa4no"
            b"de\x01\xa6update\x01\xadcheckpoint_id\x01"
        ),
    ),
    (
        timeline.Edge,
        (
            b"\x92\xc7\x1f\x0cforkpoint.timeline.results:Edge\x84\xa4kind\xa1a\xa5"
            b"label\xa1a\xa6source\xa1a\xa6target\xa1a"
        ),
    ),
    (
        errors.UnknownNodeError,
        (
            b"\x92\xc75\x12forkpoint.engine.stepping.planning:Unmap"
            b"pedRouteError\x81\xa8.content\x92\xc7\x00\x01\xa1x"
        ),
    ),
]


@pytest.mark.parametrize(("cls", "data"), WRITTEN_BY_THE_FIRST_RELEASE)
def test_our_own_classes_are_read_under_their_former_internal_paths(cls, data):
    assert isinstance(thaw(unpack(data), Classes()), cls)


def test_a_public_class_is_stored_under_its_public_module():
    assert b"forkpoint.workers:UnknownRunError" in pack(freeze(workers.UnknownRunError(), "v"))
