"""`module:Model` sources under `check`."""

import json
import sys

import pytest

from tests.workflow.files import write_file

PLAIN = """
import datetime, decimal, enum, typing, uuid
import pydantic

class Colour(enum.Enum):
    RED = "red"

class Line(pydantic.BaseModel):
    price: decimal.Decimal
    share: float = pydantic.Field(ge=0, le=1)
    colours: list[Colour]

class Order(pydantic.BaseModel):
    id: uuid.UUID
    day: datetime.date
    sent: datetime.datetime | None = None
    link: pydantic.HttpUrl
    lines: list[Line]
    parts: list["Order"]
    extras: dict[str, typing.Any]
"""

ITEMS = """import pydantic

class Item(pydantic.BaseModel):
    name: str
    unit_code: str = pydantic.Field(alias="unitCode", json_schema_extra={"maxlength": 3})
"""

MODELS = """import pydantic
from store.items import Item

class Order(pydantic.BaseModel):
    items: list[Item] | None

class Even(pydantic.BaseModel):
    count: int

    @pydantic.field_validator("count")
    def _is_even(cls, count):
        assert count % 2 == 0
        return count

class Local(pydantic.BaseModel):
    file: pydantic.FilePath

Anything = dict[str, object]
"""


@pytest.fixture(autouse=True)
def _write_package():
    write_file("src/store/__init__.py", ""), write_file("src/store/plain.py", PLAIN)
    write_file("src/store/items.py", ITEMS), write_file("src/store/models.py", MODELS)
    write_file("src/store/broken.py", "import json\njson.loads('{')")
    write_file("src/store/garbled.py", "\n\nclass :")
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "store"]:
        del sys.modules[name]


def test_plain_models_and_their_own_schemas_are_exact(run):
    assert "[closed]" not in run("check", "--exact", "store.plain:Order").stdout
    write_file("order.json", sys.modules["store.plain"].Order.model_json_schema())
    assert "date" not in run("check", "--exact", "order.json").stdout


def test_a_python_validator_is_a_warning(run):
    [finding] = json.loads(run("check", "store.models:Even", "--format", "json").stdout)
    assert (finding["kind"], finding["severity"]) == ("validator", "warning")
    assert (finding["path"], finding["line"]) == ("src/store/models.py", 8)
    run("check", "store.models:Even", "--deny", "validator", code=1)


@pytest.mark.parametrize(
    ("arguments", "position"),
    [
        (["store.models:Order"], "items.py,line=5,col=5,"),
        (["store.models:Local"], "models.py,line=1"),
        (["store.models:Even", "--limit-states", "1", "--allow", "validator"], "models.py,line=7,"),
        (["store.models:Anything", "--deny", "depth"], "models.py,line=18,"),
        (["store.models:Absent"], "models.py,title"),
        (["store.broken:Order"], "broken.py,line=2,"),
        (["store.garbled:Order"], "garbled.py,line=3,"),
    ],
)
def test_an_annotation_is_at_the_declaration(run, arguments, position):
    output = run("check", *arguments, "--format", "github", code=1).stdout
    assert output.startswith(f"::error file=src/store/{position}")


def test_a_module_that_is_absent_has_no_file(run):
    output = run("check", "store.absent:Order", "--format", "github", code=1).stdout
    assert "file=" not in output and "store.absent" in output
