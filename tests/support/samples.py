"""Everyday schemas, each with a request and a valid answer, for the benchmarks of serving."""

import json
from pathlib import Path
from typing import NamedTuple


class Sample(NamedTuple):
    request: str
    schema: dict
    answer: object


def _make_object_schema(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


_TEXT = {"type": "string"}

SAMPLES = [
    Sample(
        "Write an invoice for two desk lamps",
        json.loads((Path(__file__).parents[2] / "examples/invoice.json").read_text()),
        {
            "number": "INV-2041",
            "issued": "2026-03-14",
            "customer": "Harbour Street Bakery",
            "items": [{"description": "Brass desk lamp", "quantity": 2, "unit_price": 64.5}],
            "total": 129,
            "currency": "EUR",
            "status": "sent",
        },
    ),
    Sample(
        "Review a film that you liked",
        _make_object_schema(
            title=_TEXT,
            review={"type": "string", "minLength": 10, "maxLength": 400},
            stars={"type": "integer", "minimum": 1, "maximum": 5},
            tags={"type": "array", "items": _TEXT, "minItems": 1},
        ),
        {
            "title": "The Lighthouse Keeper's Daughter",
            "review": "Slow at first, but the last hour earns every minute that came before it.",
            "stars": 4,
            "tags": ["drama", "coastal", "family"],
        },
    ),
    Sample(
        "Call a tool to find the weather in Lisbon, then one to book a table",
        {
            "type": "array",
            "minItems": 1,
            "items": {
                "anyOf": [
                    _make_object_schema(
                        name={"const": "weather"}, city=_TEXT, unit={"enum": ["C", "F"]}
                    ),
                    _make_object_schema(
                        name={"const": "book"}, guests={"type": "integer"}, note=_TEXT
                    ),
                ]
            },
        },
        [
            {"name": "weather", "city": "Lisbon", "unit": "C"},
            {"name": "book", "guests": 6, "note": "By the window, if there is still room"},
        ],
    ),
    Sample(
        "Describe a person",
        _make_object_schema(
            name=_TEXT,
            born={"type": "string", "format": "date"},
            phone={"type": "string", "pattern": "^[0-9]{3}-[0-9]{4}$"},
            height={"type": ["number", "null"]},
            address=_make_object_schema(street=_TEXT, city=_TEXT),
        ),
        {
            "name": "Inês Carvalho",
            "born": "1988-11-02",
            "phone": "555-0142",
            "height": 1.71,
            "address": {"street": "14 Rua das Flores", "city": "Porto"},
        },
    ),
    Sample(
        "Give the settings of a web server",
        {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean"]}},
        {
            "host": "localhost",
            "port": 8080,
            "log_format": "time, level and message",
            "compress": True,
            "timeout_seconds": 12.5,
            "document_root": "public/site",
        },
    ),
]
