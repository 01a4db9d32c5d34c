"""The state of an incarnation's etcd lease, which also tells whether etcd has had an outage."""

import math

from farro_client.routing.cluster_clock import read_clock
from farro_placement.membership import LEASE_SECONDS

RECOVERY_SECONDS = 5.0
"""After an outage of etcd, the time that every silo has to publish itself under a new lease."""
# An outage that can expire another silo's lease delays this silo's renewals by more than this.
_MAX_RENEWAL_GAP_SECONDS = LEASE_SECONDS / 2


class EtcdLease:
    """An incarnation's current lease. The heartbeat's thread and the event loop both use it."""

    def __init__(self) -> None:
        self.id = 0
        """0 until a lease has been granted."""
        self._lost_id: int | None = None
        self._renewed_at = math.inf
        self._outage_seen_at = -math.inf
        self._replaced_at = -math.inf

    @property
    def is_lost(self) -> bool:
        return self._lost_id == self.id

    def assign(self, lease_id: int) -> None:
        if self.is_lost:
            self._replaced_at = read_clock()
        self.id, self._lost_id = lease_id, None

    def record_renewal(self) -> None:
        if self._is_renewal_overdue():
            self.record_outage()
        self._renewed_at = read_clock()

    def record_loss(self, lease_id: int) -> None:
        """Does nothing if `lease_id` has already been replaced."""
        if lease_id == self.id:
            self._lost_id = lease_id

    def record_outage(self) -> None:
        self._outage_seen_at = read_clock()

    def can_trust_absence(self, absent_since: float) -> bool:
        """Returns whether a member that etcd has lacked since `absent_since` has really left.

        After an outage the member gets `RECOVERY_SECONDS` to return. Late renewals don't restart
        that period, or a silo that stalls often could never replace another.
        """
        if self.is_lost or self._is_renewal_overdue():
            return False
        recovery_started_at = max(self._replaced_at, min(self._outage_seen_at, absent_since))
        return read_clock() - recovery_started_at >= RECOVERY_SECONDS

    def _is_renewal_overdue(self) -> bool:
        return read_clock() - self._renewed_at > _MAX_RENEWAL_GAP_SECONDS
