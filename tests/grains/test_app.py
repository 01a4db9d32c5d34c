from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

import pytest

from farro import Agent, App, DefinitionError, handler


@pytest.fixture
def app():
    return App()


async def test_resources_open_in_order_and_close_in_reverse(app):
    closed = []
    app.provide("provided", "a")

    @app.resource
    def plain(provided):
        return provided + "b"

    @app.resource
    async def awaited(plain):
        return plain + "c"

    @app.resource
    def yielded(awaited):
        yield awaited + "d"
        closed.append("d")

    @app.resource
    async def streamed(yielded):
        yield yielded + "e"
        closed.append("e")

    @app.resource
    @contextmanager
    def managed(streamed):
        yield streamed + "f"
        closed.append("f")

    @app.resource
    @asynccontextmanager
    async def last(managed, optional="g"):
        yield managed + optional
        closed.append("g")

    async with app.open_resources() as resources:
        assert resources["last"] == "abcdefg" and not closed
    assert closed == list("gfed")


async def test_a_resource_that_fails_to_open_closes_the_earlier_ones(app):
    closed = []

    @app.resource
    def pool():
        yield
        closed.append("pool")

    @app.resource
    def model(key):
        pass

    with pytest.raises(DefinitionError, match=r"app\.provide\('key'"):
        async with app.open_resources():
            pass
    assert closed == ["pool"]


async def test_a_provided_value_overrides_a_resource(app):
    @app.resource
    def model():
        raise AssertionError

    app.provide("model", len)
    async with app.open_resources() as resources:
        assert resources == {"model": len}


@dataclass
class Ping:
    pass


def test_a_constructor_gets_only_the_resources_that_it_names(app):
    @app.agent("writer")
    class Writer(Agent):
        def __init__(self, model, style="plain"): ...

        @handler
        async def ping(self, message: Ping): ...

    assert app.types["writer"].select_arguments({"model": 1, "pool": 2}) == {"model": 1}
    with pytest.raises(DefinitionError, match="Writer takes `model`"):
        app.types["writer"].select_arguments({})


def test_invalid_middleware_raises_an_error_that_states_the_fix(app):
    async def two_parameter_middleware(message, proceed): ...

    with pytest.raises(DefinitionError, match=r"\(message, ctx, proceed\)"):
        app.incoming(two_parameter_middleware)
    with pytest.raises(DefinitionError, match="async def"):
        app.outgoing(lambda outgoing, proceed: None)
    assert app.outgoing(two_parameter_middleware) is two_parameter_middleware
