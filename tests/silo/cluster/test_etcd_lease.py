import pytest

from farro_silo.cluster.etcd_lease import RECOVERY_SECONDS, EtcdLease


class FakeClock:
    def __init__(self):
        self.now = 0.0

    def read_time(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr("farro_silo.cluster.etcd_lease.read_clock", clock.read_time)
    return clock


@pytest.fixture
def lease(clock):
    lease = EtcdLease()
    lease.assign(1)
    lease.record_renewal()
    return lease


def test_absence_is_trusted_at_once_while_renewals_are_on_time(clock, lease):
    clock.now += 0.5
    assert lease.can_trust_absence(clock.now)


def test_absence_is_never_trusted_while_renewals_fail(clock, lease):
    clock.now += 100
    assert not lease.can_trust_absence(0)


def test_absence_is_trusted_only_after_the_recovery_period_of_a_new_lease(clock, lease):
    lease.record_loss(1)
    clock.now = assigned_at = 100
    lease.assign(2)
    lease.record_loss(1)
    while clock.now < assigned_at + RECOVERY_SECONDS:
        lease.record_renewal()
        assert not lease.can_trust_absence(0)
        clock.now += 0.5
    assert lease.can_trust_absence(0)


def test_repeated_late_renewals_defer_an_absence_for_one_recovery_period(clock, lease):
    for _ in range(10):
        clock.now += 2
        lease.record_renewal()
        assert lease.can_trust_absence(1) == (clock.now - 1 >= RECOVERY_SECONDS)
