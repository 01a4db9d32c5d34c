"""An activation's copies of its encoded state."""

from typing import Any

from farro.agent import Agent
from farro.agent_type import StateType
from farro.codec import UnknownFields
from farro.errors import FarroError, InvalidValue
from farro_silo.activations.memory_meter import (
    ACTIVATION_OVERHEAD_BYTES,
    MemoryMeter,
    estimate_state_bytes,
)
from farro_silo.commits.write import AgentRow
from farro_silo.store.store import StoredState

# A state is measured again once its length has changed by this many bytes plus a sixteenth.
_LENGTH_TOLERANCE_BYTES = 64


class StateCache(AgentRow, gc=False):
    """The state as it was last submitted to the committer, and as it was last committed."""

    state_type: StateType | None = None
    submitted: bytes | None = None
    """None until the state has been loaded."""
    committed: bytes = b""
    unknown_fields: UnknownFields | None = None
    """The stored fields that this version of the state's class lacks."""
    meter: MemoryMeter | None = None
    estimated_bytes: int = 0
    """What the activation has added to `meter`."""
    measured_length: int = 0
    """The length of the encoded state from which `estimated_bytes` was computed."""

    def attach_meter(self, meter: MemoryMeter) -> None:
        self.meter, self.estimated_bytes = meter, ACTIVATION_OVERHEAD_BYTES
        meter.add_bytes(ACTIVATION_OVERHEAD_BYTES)

    def detach_meter(self) -> None:
        if self.meter is not None:
            self.meter.add_bytes(-self.estimated_bytes)
            self.meter, self.estimated_bytes = None, 0

    def load(self, agent: Agent[Any], stored: StoredState | None) -> None:
        """Gives `agent` the state that the store holds for it, or else the default state."""
        state_type = self.state_type
        assert state_type is not None
        if stored is None:
            agent.state, body, self.version = (
                state_type.create_default(),
                state_type.default_json,
                0,
            )
        else:
            try:
                self.restore(agent, stored.body)
                if stored.migrations and self.unknown_fields:
                    state_type.check_migrations(stored.migrations, self.unknown_fields)
            except InvalidValue as error:
                raise InvalidValue(
                    f"the stored state of {self.address} can't be read, and stays as it is: {error}"
                ) from None
            # It is encoded again, so that an older version's JSON doesn't count as a change.
            body = state_type.codec.encode(agent.state, self.unknown_fields)
            self.version = stored.version
        self.submitted = body
        self.mark_committed(body)

    def restore(self, agent: Agent[Any], body: bytes) -> None:
        """Gives `agent` the state that `body` encodes."""
        assert self.state_type is not None
        unknown_fields = UnknownFields()
        agent.state = self.state_type.codec.decode(body, unknown_fields)
        self.unknown_fields = unknown_fields or None

    def take_snapshot(self, agent: Agent[Any]) -> bytes | None:
        """Returns the encoded state of `agent`, or None if that state is invalid."""
        assert self.state_type is not None
        try:
            return self.state_type.codec.encode(agent.state, self.unknown_fields)
        except FarroError:
            return None

    def submit_changes(self, agent: Agent[Any]) -> bytes | None:
        """Returns the encoded state of `agent` if it has changed. The caller must write it."""
        assert self.state_type is not None
        codec = self.state_type.codec
        body = codec.encode(agent.state, self.unknown_fields)
        if body == self.submitted:
            return None
        if codec.has_validation:
            codec.validate_body(body)
        self.submitted = body
        return body

    def submit_deletion(self, agent: Agent[Any]) -> None:
        assert self.state_type is not None
        self.restore(agent, self.state_type.default_json)
        self.submitted = self.state_type.default_json

    def mark_committed(self, body: bytes | None) -> None:
        """Records that `body` has committed; with None, that the deletion of the state has."""
        if body is None:
            if self.state_type is None:
                return
            body = self.state_type.default_json
        self.committed, length = body, self.measured_length
        if abs(len(body) - length) > _LENGTH_TOLERANCE_BYTES + length // 16 and self.meter:
            estimated_bytes = ACTIVATION_OVERHEAD_BYTES + estimate_state_bytes(body)
            self.meter.add_bytes(estimated_bytes - self.estimated_bytes)
            self.estimated_bytes, self.measured_length = estimated_bytes, len(body)

    def discard_submitted(self) -> None:
        self.submitted = self.committed

    def invalidate(self) -> None:
        """Makes the next turn load the state from the store."""
        self.submitted = self.unknown_fields = None
