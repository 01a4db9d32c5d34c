"""Compares the values that agents stored with the outcomes that clients observed."""

from collections import Counter, defaultdict

LEDGER_TYPES = ("ledger", "mirror", "relay", "journal", "planned", "reentrant", "autogen")
LEDGER_TYPES_BY_ROUTE = {
    "call": {"ledger"},
    "tell": {"ledger"},
    "publish": {"ledger", "mirror"},
    "relay call": {"ledger", "mirror", "relay"},
    "relay tell": {"ledger", "mirror", "relay"},
    "journal call": {"journal"},
    "stateless call": {"planned"},
    "stateless tell": {"planned"},
    "replayed tell": {"planned"},
    "reentrant call": {"reentrant"},
    "reentrant tell": {"reentrant"},
    "autogen call": {"autogen"},
}
_UNORDERED_ROUTES = ("replayed tell", "reentrant call", "reentrant tell", "autogen call")
_TYPE_PAIRED_WITH_MIRROR = {"publish": "ledger", "relay call": "relay", "relay tell": "relay"}


def find_violations(attempts, ledgers):
    """Yields a description of each violation. `ledgers` maps each (type, key) to its values."""
    attempts_by_key = defaultdict(list)
    for attempt in attempts:
        attempts_by_key[attempt.key].append(attempt)
    for (ledger_type, key), values in ledgers.items():
        yield from _check_ledger(f"{ledger_type}/{key}", ledger_type, values, attempts_by_key[key])
    for key, key_attempts in attempts_by_key.items():
        stored_values = {
            ledger_type: set(ledgers[ledger_type, key]) for ledger_type in LEDGER_TYPES
        }
        for attempt in key_attempts:
            # Both messages commit atomically, so any value is in both or neither.
            paired_type = _TYPE_PAIRED_WITH_MIRROR.get(attempt.route)
            if paired_type and (attempt.value in stored_values[paired_type]) != (
                attempt.value in stored_values["mirror"]
            ):
                yield f"{attempt} reached only one of the {paired_type} and the mirror"


def _check_ledger(address, ledger_type, values, attempts):
    values = [value.partition("@")[0] for value in values]
    for value, count in Counter(values).items():
        if count > 1:
            yield f"{address} has {value} {count} times"
    positions = {value: index + 1 for index, value in enumerate(values)}
    allowed_values, last_positions = set(), defaultdict(int)
    for attempt in attempts:
        if ledger_type not in LEDGER_TYPES_BY_ROUTE[attempt.route] or attempt.outcome in (
            "rejected",
            "rolled back",
        ):
            continue
        allowed_values.add(attempt.value)
        if attempt.outcome != "acknowledged":
            continue
        if attempt.value not in positions:
            yield f"{address} lost {attempt}"
            continue
        position, sender = positions[attempt.value], (attempt.client_index, attempt.route)
        if position < last_positions[sender] and attempt.route not in _UNORDERED_ROUTES:
            yield f"{address} has {attempt} out of order"
        last_positions[sender] = position
        if ledger_type == "ledger" and attempt.position not in (None, position):
            yield f"{address} has {attempt} at position {position}"
    for value in positions.keys() - allowed_values:
        yield f"{address} has {value}, which was rejected, rolled back or never sent to it"
