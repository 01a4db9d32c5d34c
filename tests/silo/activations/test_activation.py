"""The encapsulation of the two state machines."""

import ast
from pathlib import Path

import pytest

import farro_silo
from farro import Context
from farro_silo.activations.activation import Activation, Turn
from farro_silo.activations.context import TurnContext

FIELDS = {*Activation.__slots__, *Turn.__struct_fields__}
PACKAGE = Path(farro_silo.__file__).parent


def find_field_assignments(source):
    """Returns the assignments to a field of anything that is named as a turn or an activation."""
    assignments = []
    tree = ast.parse(source)
    turn_classes = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef) and "Turn" in map(ast.unparse, node.bases)
    ]
    for scope in [tree, *turn_classes]:
        suffixes = ("turn", "activation") if scope is tree else ("self",)
        for node in ast.walk(scope):
            is_store = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
            if is_store and node.attr in FIELDS and ast.unparse(node.value).endswith(suffixes):
                assignments.append(ast.unparse(node))
    return assignments


@pytest.mark.parametrize(
    "source",
    [
        "write.turn.state = 1",
        "a, activation.mailbox = 1, 2",
        "class A(Turn):\n def f(self): self.deadline += 1",
    ],
)
def test_assignment_check_finds_an_assignment(source):
    assert len(find_field_assignments(source)) == 1


def test_no_other_module_assigns_a_field_of_a_turn_or_an_activation():
    paths = set(PACKAGE.rglob("*.py")) - {PACKAGE / "activations" / "activation.py"}
    assignments = {path.name: find_field_assignments(path.read_text()) for path in paths}
    assert {name: found for name, found in assignments.items() if found} == {}


def test_handler_context_exposes_only_the_public_protocol():
    def list_public_names(cls):
        return {name for name in dir(cls) if not name.startswith("_")}

    assert list_public_names(TurnContext) == list_public_names(Context)
