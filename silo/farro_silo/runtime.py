"""Constructs the components that host agents for one incarnation of a silo, lowest layer first."""

import itertools
from collections.abc import Coroutine, Mapping
from typing import Any

from farro.agent_type import AgentType
from farro.app import App
from farro.management import DELETE_MESSAGE
from farro.run_messages import RUNS_TYPE
from farro.system_messages import (
    MESSAGE_REGISTRY_TYPE,
    PRODUCER_TYPE,
    REGISTRY_TYPE,
    RESERVED_PREFIX,
    SILO_CONTROL_TYPE,
)
from farro_client import Client
from farro_client.routing.router import Router
from farro_client.tracing import find_trace_header_source
from farro_placement import View
from farro_silo.activations.activation import TurnWrite
from farro_silo.activations.catalog import Catalog
from farro_silo.activations.collector import Collector
from farro_silo.activations.commit_outcomes import CommitOutcomeHandler
from farro_silo.activations.context import TurnOperations
from farro_silo.activations.dispatcher import Dispatcher
from farro_silo.activations.handler_threads import HandlerThreads
from farro_silo.activations.invoker import Invoker
from farro_silo.activations.journal_reader import JournalReader
from farro_silo.activations.lifecycle_turns import DELETE_HANDLER
from farro_silo.activations.nested_calls import NestedCallSender
from farro_silo.activations.outbox import Outbox
from farro_silo.activations.quarantine import Quarantine
from farro_silo.activations.runner import Runner
from farro_silo.activations.step_runner import StepRunner
from farro_silo.activations.turn_writer import TurnWriter
from farro_silo.activations.type_context import AgentTypeContext
from farro_silo.calls.admission import Admission
from farro_silo.calls.deadlock_detector import DeadlockDetector
from farro_silo.calls.drain import Drain
from farro_silo.calls.sessions import Sessions
from farro_silo.cluster.handoff_announcer import HandoffAnnouncer
from farro_silo.cluster.ownership import OwnershipTracker
from farro_silo.commits.group_committer import GroupCommitter
from farro_silo.commits.message_rows import MessageLimits
from farro_silo.delivery.budget import DeliveryBudget
from farro_silo.delivery.dead_letter_hook import DEAD_LETTER_HANDLER, DEAD_LETTER_MESSAGE
from farro_silo.delivery.delivery_turn import DeliveryConfig
from farro_silo.delivery.due_poller import DuePoller
from farro_silo.delivery.inbox_reader import InboxReader
from farro_silo.delivery.inbox_scanner import InboxScanner
from farro_silo.delivery.retention_sweeper import sweep_periodically
from farro_silo.delivery.topic_listeners import TopicListeners
from farro_silo.fence_lease import FenceLease
from farro_silo.runs.control import RunControl
from farro_silo.runs.control_handlers import ControlHandlers
from farro_silo.runs.conversation_control import ConversationControl
from farro_silo.runs.launcher import RunLauncher
from farro_silo.runs.queue import RunConfig
from farro_silo.runs.queue_loader import QueueLoader
from farro_silo.runs.watching import EventReader
from farro_silo.settings import Settings
from farro_silo.store import Store
from farro_silo.store.registry_cache import RegistryCache
from farro_silo.system_grains.benchmark import CounterGrain, EchoGrain
from farro_silo.system_grains.message_registry import MessageRegistry, RetentionLimits
from farro_silo.system_grains.producer import ProducerGrain
from farro_silo.system_grains.registry import Registry
from farro_silo.system_grains.run_reader import RunReader
from farro_silo.system_grains.silo_control import SiloControlGrain
lazy from farro_silo.activations.tracing import trace_step, trace_turn

SYSTEM_TYPES = (
    AgentType(REGISTRY_TYPE, Registry),
    AgentType(MESSAGE_REGISTRY_TYPE, MessageRegistry),
    AgentType(SILO_CONTROL_TYPE, SiloControlGrain, reentrant=True, local=True),
    AgentType(RUNS_TYPE, RunReader),
    AgentType(PRODUCER_TYPE, ProducerGrain, idle=60.0),
    AgentType(f"{RESERVED_PREFIX}echo", EchoGrain, idle=10.0),
    AgentType(f"{RESERVED_PREFIX}tally", CounterGrain, idle=10.0),
)


class SiloRuntime:
    """Hosts agents. Each component gets all that it depends on in its constructor."""

    def __init__(
        self,
        incarnation: str,
        settings: Settings,
        app: App,
        store: Store,
        router: Router,
        lease: FenceLease,
    ) -> None:
        self._default_idle_timeout = settings.idle
        self._store, self._router = store, router
        create_message_id = map(f"{incarnation}-{{}}".format, itertools.count(1)).__next__

        # Commits.
        self.registry = registry = RegistryCache(store.list_registry_changes)
        limits = MessageLimits(settings.inbox_messages, settings.inbox_bytes, settings.hold_events)
        self._committer = committer = GroupCommitter[TurnWrite](
            incarnation, store, registry, limits
        )

        # Activations.
        self.catalog = catalog = Catalog(settings.max_activation_bytes)
        writer = TurnWriter(store, committer.submit, lease)
        get_trace_headers = find_trace_header_source()
        tracing = [] if get_trace_headers is None else [trace_turn]
        self._threads = threads = HandlerThreads()
        invoker = Invoker([*tracing, *app.incoming_middleware], writer, threads)
        nested_calls = NestedCallSender(
            router, writer, catalog.types, registry, app.outgoing_middleware, get_trace_headers
        )
        steps = StepRunner(nested_calls, writer, threads, trace_step if tracing else None)
        run_config = RunConfig(settings.run_retention, store.clock.get_time, create_message_id)
        run_queues = QueueLoader(writer, run_config)
        operations = TurnOperations(
            writer,
            nested_calls,
            steps,
            Outbox(registry, create_message_id),
            JournalReader(store.journals, writer),
            run_queues.get_queue,
        )
        self.quarantine = Quarantine(writer)
        runner = Runner(invoker, committer, operations, self.quarantine)
        announcer = HandoffAnnouncer(catalog)
        self.dispatcher = dispatcher = Dispatcher(runner.run, committer.submit, announcer)
        self.scheduler = dispatcher.scheduler
        self._collector = collector = Collector(catalog, dispatcher, settings.max_activations)

        # Ownership.
        self.ownership = ownership = OwnershipTracker(
            incarnation, router.view, catalog, dispatcher, collector, announcer
        )

        # Delivery.
        config = DeliveryConfig(
            settings.attempts,
            settings.backoff,
            registry,
            create_message_id,
            store.clock.get_time,
            incarnation,
        )
        budget = DeliveryBudget(catalog, dispatcher)
        self._inbox_reader = inbox_reader = InboxReader(
            store.messages, catalog, dispatcher, ownership, router, config, budget
        )
        self._run_launcher = RunLauncher(
            dispatcher, writer, steps, run_queues, config, inbox_reader, budget
        )
        self._due_poller = DuePoller(
            store.messages,
            catalog,
            inbox_reader,
            self._run_launcher.try_deliver_tick,
            store.clock.get_time,
        )
        self._inbox_scanner = InboxScanner(
            store.messages,
            registry,
            catalog,
            inbox_reader,
            self._due_poller,
            ownership.ownership_changed,
        )
        self._topic_listeners = TopicListeners(store.messages, router)

        # The messages that control runs.
        events = EventReader(dispatcher, writer)
        run_control = RunControl(writer, run_queues, events)
        self._control_handlers = ControlHandlers(
            run_control, ConversationControl(store, run_queues, run_control, events)
        )

        # Calls.
        self._drain = drain = Drain(catalog, dispatcher, collector, ownership)
        self._deadlock_detector = DeadlockDetector(catalog, dispatcher, ownership, drain, router)
        admission = Admission(catalog, dispatcher, ownership, drain)
        self.sessions = Sessions(
            admission,
            ownership,
            announcer,
            inbox_reader,
            self._topic_listeners,
            self._deadlock_detector,
            store.clock,
        )

        # System grains, whose constructors take these by name.
        resources = {
            "registry": registry,
            "messages": store.messages,
            "retention": RetentionLimits(
                settings.retention,
                settings.inbox_messages,
                settings.inbox_bytes,
                settings.max_dead_letters,
                settings.max_dead_letter_bytes,
            ),
            "catalog": catalog,
            "dispatcher": dispatcher,
            "ownership": ownership,
            "store": store,
            "clock": store.clock,
            "hosted_types": catalog.types,
            "is_hosted": lambda name: name in ownership.view.placements,
        }
        for system_type in SYSTEM_TYPES:
            self.add_type(system_type, resources)

    def add_type(self, agent_type: AgentType, resources: Mapping[str, Any]) -> None:
        if agent_type.name in self.catalog.types:
            return  # it was withdrawn, and may still have activations
        self.catalog.types[agent_type.name] = AgentTypeContext(
            agent_type,
            agent_type.select_arguments(resources),
            agent_type.idle or self._default_idle_timeout,
            {
                DELETE_MESSAGE: DELETE_HANDLER,
                DEAD_LETTER_MESSAGE: DEAD_LETTER_HANDLER,
                **self._control_handlers.select_handlers(agent_type),
            },
            self._store.clock.get_time,
        )

    def deactivate_type(self, name: str) -> None:
        """Deactivates all agents of the type `name`, pinned ones too."""
        if type_context := self.catalog.types.get(name):
            for activation in list(type_context.activations.values()):
                self.dispatcher.deactivate(activation)

    def create_background_tasks(self) -> list[Coroutine[Any, Any, None]]:
        """Returns the coroutines that have to run for as long as the incarnation hosts agents."""
        return [
            self._committer.run(
                self._inbox_reader.on_commit,
                self._due_poller.on_commit,
                self._run_launcher.on_commit,
                self._topic_listeners.on_commit,
                # This is last, so that a client gets a turn's events before its reply.
                CommitOutcomeHandler(self.dispatcher).on_commit,
            ),
            self._store.clock.run(),
            self.sessions.send_time_periodically(),
            self._inbox_reader.run(),
            self._due_poller.run(),
            self._inbox_scanner.run(),
            sweep_periodically(self._store, self._inbox_reader, Client.from_router(self._router)),
            self._deadlock_detector.run(),
            self._collector.run(),
        ]

    def apply_view(self, view: View) -> None:
        # The view is sent first, as a router needs it to act on a redirect or a handoff.
        self.sessions.announce_view(view)
        self.ownership.apply_view(view)
        self._drain.redirect_deferred_calls()

    def begin_drain(self) -> None:
        self.dispatcher.begin_drain()
        self._inbox_reader.on_drain()
        self._run_launcher.on_drain()

    async def finish_drain(self) -> None:
        await self._drain.finish()

    def abort(self) -> None:
        self.sessions.stop_reading()
        self.dispatcher.abort()
        self._threads.close()
