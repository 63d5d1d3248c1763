"""A mixed load from eight clients: valid, invalid and heavy requests, and dropped connections."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import openai

from tests.hosts.servers.clients import (
    MESSAGES,
    PERSON,
    check_reply,
    expect_rejection,
    make_cases,
    make_schema_case,
    make_schema_format,
    send_chat,
)
from tests.support.real_servers import HEAVY_SCHEMA

_CLIENT_COUNT = 8


def run_load(server, count):
    """Send `count` requests, check each reply and that the server is still up, and print totals."""
    cases = list(make_cases(server.host).values())

    def send_request(number):
        rng = random.Random(number)
        options = {"thinks": rng.random() < 0.4, "stream": rng.random() < 0.5}
        new_schema = {"type": "array", "items": PERSON, "minItems": 1, "maxItems": 2 + number}
        if number % 50 == 7:
            with expect_rejection("limit"):
                send_chat(server, response_format=make_schema_format(HEAVY_SCHEMA), **options)
            return "heavy"
        if number % 10 == 3:
            with expect_rejection("minLength"):
                send_chat(
                    server, response_format=make_schema_format({"minLength": -number}), **options
                )
            return "bad"
        if number % 10 == 5:
            schema = HEAVY_SCHEMA | {"maxProperties": 9} if number == 5 else new_schema
            _drop_connection(server, make_schema_format(schema), number % 20 == 15)
            return "dropped"
        check_reply(
            server,
            make_schema_case(new_schema) if rng.random() < 0.2 else rng.choice(cases),
            **options,
        )
        return "valid"

    with ThreadPoolExecutor(_CLIENT_COUNT) as clients:
        print(server.host, dict(Counter(clients.map(send_request, range(count)))))
    check_reply(server, make_schema_case(PERSON))


def _drop_connection(server, response_format, is_midway):
    """Disconnect during a stream if `is_midway`, and otherwise before any reply."""
    arguments = {"messages": MESSAGES, "response_format": response_format, "max_tokens": 400}
    create = server.client.chat.completions.create
    if is_midway:
        with create(model="model", stream=True, **arguments) as stream:
            next(stream), next(stream)
    else:
        with suppress(openai.APITimeoutError):
            create(model="model", timeout=0.2, **arguments)
