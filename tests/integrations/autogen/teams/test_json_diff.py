import copy

from hypothesis import given
from hypothesis import strategies as st

from farro_autogen.teams import json_diff

documents = st.recursive(
    st.none() | st.booleans() | st.just(0.0) | st.integers(0, 2) | st.text("ab", max_size=1),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text("ab", max_size=1), children)
    ),
)


@given(documents, documents)
def test_applying_a_diff_to_the_old_document_gives_the_new_one(old, new):
    patched = json_diff.apply_changes(copy.deepcopy(old), json_diff.compute_changes(old, new))
    assert repr(patched) == repr(new)


def test_a_value_in_a_list_that_changes_only_its_type_is_a_change():
    assert json_diff.compute_changes([{"a": 0}], [{"a": False}]) == [["set", [], [{"a": False}]]]


def test_diff_of_an_extended_list_contains_only_the_new_items():
    assert json_diff.compute_changes({"a": [1, 2]}, {"a": [1, 2, 3]}) == [["extend", ["a"], [3]]]


@given(st.lists(st.integers(0, 5)), st.lists(st.integers(0, 5)))
def test_diff_of_lists_that_share_items_gives_the_new_list(old_indexes, new_indexes):
    items = [{"index": index} for index in range(6)]
    old, new = ([items[index] for index in indexes] for indexes in (old_indexes, new_indexes))
    assert json_diff.apply_changes(copy.deepcopy(old), json_diff.compute_changes(old, new)) == new


def test_diff_of_a_trimmed_list_contains_only_the_new_items():
    old = [{"index": index} for index in range(100)]
    assert json_diff.compute_changes(old, [*old[1:], {"index": 100}]) == [
        ["splice", [], [["copy", 1, 100], ["insert", [{"index": 100}]]]]
    ]
