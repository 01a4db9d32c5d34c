from collections import defaultdict, deque
from itertools import combinations

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from farro_placement import Member, View
from farro_placement.handoff import Handoff

ADDRESSES = [f"counter/{key}" for key in range(24)]
HOSTED_TYPES = {"counter": None}


def create_view(revision, names):
    return View("", (0, revision), tuple(Member(name, name, "", HOSTED_TYPES) for name in names))


ONE_SILO_VIEW, TWO_SILO_VIEW = create_view(1, "a"), create_view(2, "ab")
MOVED_ADDRESS = next(address for address in ADDRESSES if TWO_SILO_VIEW.get_owner(address) == "b")
UNMOVED_ADDRESS = next(address for address in ADDRESSES if TWO_SILO_VIEW.get_owner(address) == "a")


def test_a_joining_silo_waits_for_handoff_started_and_then_for_each_busy_agent():
    idle_address = next(
        address
        for address in ADDRESSES
        if TWO_SILO_VIEW.get_owner(address) == "b" and address != MOVED_ADDRESS
    )
    handoff = Handoff("b", TWO_SILO_VIEW, ["a", "b"])
    assert not handoff.can_activate(idle_address)
    handoff.record_handoff_started("a", TWO_SILO_VIEW.version, {MOVED_ADDRESS: True})
    assert handoff.can_activate(idle_address) and not handoff.can_activate(MOVED_ADDRESS)
    assert handoff.find_holder(MOVED_ADDRESS) == ("a", True)
    handoff.record_handoff_completed("a", [MOVED_ADDRESS])
    assert handoff.can_activate(MOVED_ADDRESS) and handoff.is_settled


def test_a_join_does_not_delay_agents_that_keep_their_owner():
    handoff = Handoff("a", ONE_SILO_VIEW, ["a"])
    handoff.apply_view(TWO_SILO_VIEW)
    assert handoff.can_activate(UNMOVED_ADDRESS)


def test_an_incarnation_in_the_store_blocks_every_agent_until_it_is_fenced():
    handoff = Handoff("a", ONE_SILO_VIEW, ["a", "crashed"])
    assert handoff.departed_incarnations == {"crashed"} and not handoff.can_activate(
        UNMOVED_ADDRESS
    )
    handoff.record_fenced("crashed")
    assert handoff.can_activate(UNMOVED_ADDRESS)


def test_handoff_started_for_a_skipped_view_is_ignored():
    handoff = Handoff("b", TWO_SILO_VIEW, ["a"])
    handoff.apply_view(create_view(4, "ab"))
    handoff.record_handoff_started("a", (0, 3), {})
    assert not handoff.can_activate(MOVED_ADDRESS)


def test_an_agent_that_moved_away_and_back_waits_for_a_new_handoff():
    handoff = Handoff("a", ONE_SILO_VIEW, [])
    handoff.apply_view(TWO_SILO_VIEW)
    handoff.apply_view(create_view(3, "a"))
    handoff.record_handoff_started("b", TWO_SILO_VIEW.version, {})
    assert handoff.can_activate(UNMOVED_ADDRESS) and not handoff.can_activate(MOVED_ADDRESS)


class SimulatedSilo:
    """Drives `Handoff` as a real silo does, and activates every agent as soon as it may."""

    def __init__(self, incarnation, view, send_frames):
        self.incarnation, self.view, self.send_frames = incarnation, view, send_frames
        self.handoff = None
        self.activated, self.busy = set(), set()
        self.is_running = True

    def create_handoff_frames(self):
        lost = {
            address: False
            for address in self.activated
            if self.view.get_owner(address) != self.incarnation
        }
        return [("view", self.view), ("record_handoff_started", self.view.version, lost)]

    def apply_view(self, view):
        if view.version <= self.view.version:
            return
        if self.incarnation not in view.by_incarnation:
            self.is_running, self.activated = False, set()
            return
        self.view = view
        if self.handoff:
            self.handoff.apply_view(view)
        self.activated = {
            address
            for address in self.activated
            if address in self.busy or view.get_owner(address) == self.incarnation
        }
        self.send_frames(self, self.create_handoff_frames())

    def receive_frame(self, sender, frame_type, *fields):
        if frame_type == "view":
            self.apply_view(*fields)
        elif self.handoff:
            getattr(self.handoff, frame_type)(sender, *fields)

    def activate_available_agents(self):
        if self.handoff and self.is_running:
            owned = (
                address for address in ADDRESSES if self.view.get_owner(address) == self.incarnation
            )
            self.activated.update(filter(self.handoff.can_activate, owned))

    def complete_turns(self, addresses):
        released = {
            address
            for address in self.busy & addresses
            if self.view.get_owner(address) != self.incarnation
        }
        self.busy -= addresses
        self.activated -= released
        self.send_frames(self, [("record_handoff_completed", released)])


indexes = st.integers(0, 11)
address_sets = st.integers(1, 3).map(lambda step: set(ADDRESSES[::step]))


class SimulatedCluster(RuleBasedStateMachine):
    """A model in which views arrive late or never, and ordered connections may break.

    A silo that is removed from the view, crashed or not, keeps its activations until it sees its
    removal or is fenced.
    """

    def __init__(self):
        super().__init__()
        self.views = [View()]
        self.members, self.silos, self.store_rows = {}, {}, set()
        self.connections = defaultdict(deque)

    def list_running_silos(self):
        return [silo for silo in self.silos.values() if silo.is_running]

    def select_silo(self, index):
        silos = self.list_running_silos()
        return [silos[index % len(silos)]] if silos else []

    def send_frames(self, sender, frames):
        for silo in self.list_running_silos():
            if silo is not sender:
                self.connections[sender.incarnation, silo.incarnation].extend(frames)

    def publish_view(self):
        self.views.append(View("", (0, len(self.views)), tuple(self.members.values())))
        return self.views[-1]

    def publish_member(self, silo, **fields):
        if silo.incarnation in self.members:
            self.members[silo.incarnation] = Member(
                silo.incarnation, silo.incarnation[-1], "", **fields
            )
            silo.apply_view(self.publish_view())

    def reconnect(self, sender, receiver):
        self.connections[sender.incarnation, receiver.incarnation] = deque(
            sender.create_handoff_frames()
        )

    def deliver_frames(self, connection, count):
        sender, receiver = connection[0], self.silos[connection[1]]
        for _ in range(min(count, len(self.connections[connection]))):
            frame = self.connections[connection].popleft()
            if receiver.is_running:
                receiver.receive_frame(sender, *frame)
                self.check_no_agent_has_two_holders()

    @initialize(size=st.integers(0, 3))
    def start_cluster(self, size):
        for name in "abc"[:size]:
            self.add_silo(name)
            self.converge()

    @rule(name=st.sampled_from("abcd"))
    def add_silo(self, name):
        if len(self.list_running_silos()) < 4:
            incarnation = f"{len(self.silos):03}{name}"
            self.members[incarnation] = Member(incarnation, name, "")
            self.silos[incarnation] = new_silo = SimulatedSilo(
                incarnation, self.publish_view(), self.send_frames
            )
            for other in self.list_running_silos()[:-1]:
                self.reconnect(other, new_silo)
                self.reconnect(new_silo, other)

    @rule(index=indexes)
    def register_silo(self, index):
        for silo in self.select_silo(index):
            if silo.handoff is None:
                self.store_rows.add(silo.incarnation)
                silo.handoff = Handoff(silo.incarnation, silo.view, self.store_rows)
                self.publish_member(silo, types=HOSTED_TYPES)

    @rule(index=indexes, hosts=st.booleans(), draining=st.booleans())
    def change_hosted_types(self, index, hosts, draining):
        for silo in self.select_silo(index):
            if silo.handoff:
                self.publish_member(silo, types=HOSTED_TYPES if hosts else {}, draining=draining)

    @rule(index=indexes, lag=st.integers(1, 3))
    def receive_view(self, index, lag):
        for silo in self.select_silo(index):
            silo.apply_view(self.views[-lag:][0])

    @rule(index=indexes, count=st.sampled_from([1, 2, 100]))
    def deliver_on_one_connection(self, index, count):
        if waiting := [connection for connection, frames in self.connections.items() if frames]:
            self.deliver_frames(waiting[index % len(waiting)], count)

    @rule(index=indexes)
    def deliver_to_all_except(self, index):
        excluded = [silo.incarnation for silo in self.select_silo(index)]
        for connection in [
            connection for connection in self.connections if connection[1] not in excluded
        ] * 2:
            self.deliver_frames(connection, 100)

    @rule(first=indexes, second=indexes)
    def break_connection(self, first, second):
        if self.select_silo(first) != self.select_silo(second):
            self.reconnect(*self.select_silo(first), *self.select_silo(second))

    @rule(index=indexes, addresses=address_sets)
    def start_turns(self, index, addresses):
        for silo in self.select_silo(index):
            silo.busy |= addresses & silo.activated

    @rule(index=indexes, addresses=address_sets)
    def finish_turns(self, index, addresses):
        for silo in self.select_silo(index):
            silo.complete_turns(addresses)

    @rule(index=indexes, crashed=st.booleans())
    def expire_lease(self, index, crashed):
        for silo in self.select_silo(index):
            silo.is_running = not crashed
            if self.members.pop(silo.incarnation, None):
                self.publish_view()

    @rule(index=indexes)
    def fence_departed_silos(self, index):
        for silo in self.select_silo(index):
            for departed in sorted(silo.handoff.departed_incarnations) if silo.handoff else ():
                if departed in self.store_rows:
                    self.store_rows.remove(departed)
                    self.silos[departed].is_running, self.silos[departed].activated = False, set()
                    if self.members.pop(departed, None):
                        self.publish_view()
                silo.handoff.record_fenced(departed)

    @invariant()
    def check_no_agent_has_two_holders(self):
        for silo in self.list_running_silos():
            silo.activate_available_agents()
        for first, second in combinations(self.silos.values(), 2):
            assert not first.activated & second.activated, (first.incarnation, second.incarnation)

    def converge(self):
        """Asserts that, with no more faults, every agent ends up activated on its owner."""
        view_count = None
        while view_count != len(self.views) or any(self.connections.values()):
            view_count = len(self.views)
            for connection in list(self.connections):
                self.deliver_frames(connection, 1000)
            for silo in self.list_running_silos():
                silo.apply_view(self.views[-1])
            for index in range(len(self.list_running_silos())):
                self.register_silo(index)
                self.fence_departed_silos(index)
            for silo in self.list_running_silos():
                if silo.busy:
                    silo.complete_turns(set(ADDRESSES))
        self.check_no_agent_has_two_holders()
        for silo in self.list_running_silos():
            assert silo.handoff.is_settled
            assert silo.activated == {
                address
                for address in ADDRESSES
                if self.views[-1].get_owner(address) == silo.incarnation
            }

    def teardown(self):
        self.converge()


TestSimulatedCluster = SimulatedCluster.TestCase
TestSimulatedCluster.settings = settings(max_examples=120, stateful_step_count=50)
