"""The parts of the OpenAPI document that client generators are sensitive to."""

import jsonschema_rs
from pydantic import BaseModel

from farro import Agent, App, handler
from farro_silo.http.openapi import build_document
from harness.support_desk import create_support_app
from harness.web_shop import Basket, Cat


class Order(BaseModel):
    quantity: int = 1


class Shop(Agent):
    @handler
    async def place_order(self, message: Order) -> Cat | Basket:
        return Cat("Tom")


def test_type_tag_and_defaulted_fields_are_plain_optional_properties():
    app = App()
    app.agent("shop")(Shop)
    document = build_document([app.types["shop"].record], requires_token=False)
    schemas = document["components"]["schemas"]
    assert "patternProperties" not in str(document)
    assert "default" not in schemas["shop.Order"]["properties"]["quantity"]
    for name, fields in [("Cat", {"name": "Tom"}), ("Basket", {"lines": []})]:
        validator = jsonschema_rs.validator_for(
            {"$ref": f"#/components/schemas/shop.{name}", "components": document["components"]}
        )
        assert validator.is_valid(fields) and validator.is_valid({"$type": name, **fields})
        assert not validator.is_valid({"$type": "Dog", **fields})


def test_run_message_has_typed_start_and_result_and_no_call():
    records = [agent_type.record for agent_type in create_support_app().types.values()]
    paths = build_document(records, requires_token=False)["paths"]
    assert "/v1/agents/desk/{key}/Refund" not in paths
    assert not [path for path in paths if "$" in path or "%24" in path]
    start = paths["/v1/runs/desk/{key}/Refund"]["post"]
    result = paths["/v1/runs/{run}/result/desk/Refund"]["get"]
    assert [
        part["content"]["application/json"]["schema"]["$ref"]
        for part in (start["requestBody"], result["responses"]["200"])
    ] == ["#/components/schemas/desk.Refund", "#/components/schemas/desk.Receipt"]
    operation_ids = [
        operation["operationId"] for item in paths.values() for operation in item.values()
    ]
    assert len(set(operation_ids)) == len(operation_ids)
    links = start["responses"]["202"]["links"].values()
    assert {link["operationId"] for link in links} <= set(operation_ids)
