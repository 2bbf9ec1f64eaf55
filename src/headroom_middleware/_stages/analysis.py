"""One readable request through the stages: look up, detect, stabilize, remember, diagnose."""

from collections.abc import Sequence
from hashlib import sha256
from threading import Lock

from .._memory.pauses import Pauses
from .._memory.steadiness import Steadiness
from .._memory.tables import Memory
from .._model.api import Api
from .._model.caller import Caller, Headers
from .._model.chain import Chain
from .._model.json import UnreadableError
from .._model.prompt import LONG_TTL, Prompt
from .._model.records import LINK, Link, Record, Writes
from .._model.result import Finding
from .._model.settings import Settings
from .._model.usage import Usage
from .._wire import volatile
from . import caller as _caller
from .diagnose import Diagnosis, diagnose
from .drift import DriftWatch
from .placement.cuts import Cut, family_keys, find_cuts
from .placement.learning import learn
from .placement.ledger import Ledger
from .placement.marker import Sites
from .plan import Plan, plan_edits, plan_unedited
from .recall import Reuse
from .record import correct, record

_NO_PLAN = Plan()


class State:
    """What one middleware remembers. `lock` is held for whatever takes more than one step."""

    def __init__(self) -> None:
        self.lock = Lock()
        self.memory = Memory()
        self.ledger = Ledger(self.memory.habits)
        self.steadiness = Steadiness()
        self.in_flight: set[bytes] = set()  # the links that unanswered requests are about to write


class Analysis:
    def __init__(
        self,
        settings: Settings,
        state: State,
        api: Api,
        prompt: Prompt,
        route: bytes,
        headers: Headers,
        caller: Caller,
        hands_off: str | None,
    ) -> None:
        """`hands_off` is the reason, if there is one already, to only observe."""
        self._settings, self._state, self._api, self._caller = settings, state, api, caller
        self.now = now = settings.clock()
        self.prompt, call = prompt, prompt.call
        self.session = _caller.session_id(headers, call)
        self.conversation = self.session or call.conversation
        self._thread = None
        if self.conversation is None:
            identity = sha256(caller.id + prompt.history.digest(1 if prompt.history.blocks else 0)).digest()
        else:
            identity = _caller.digest(self.conversation)
            self._thread = _caller.digest(self.conversation, _caller.subagent_id(headers))[:12]
        self.affinity_key = identity[:16].hex()

        self.hands_off = hands_off
        self.arm: str | None = None
        if settings.holdout and not hands_off:
            self.arm = "holdout" if int.from_bytes(identity[-6:]) < settings.holdout * 2**48 else "treated"
            self.hands_off = "holdout" if self.arm == "holdout" else None

        self._learns = settings.placement == "adaptive" and call.rules.style != "automatic"
        self._pauses = Pauses(state.memory.refusals, route + call.model.digest, caller.id, now)
        self.paused = self._pauses.paused()
        self._lay_out()
        self.writes = Writes()
        self.plan = _NO_PLAN
        self.findings: tuple[Finding, ...] = ()
        self.announced: Sequence[bytes] = ()
        self._being_written = -1
        self.cuts: list[Cut] = []
        self._candidates = prompt.system.findings and volatile.current(prompt.system.findings, now)
        self._counted: list[Cut] = []
        self._followed: list[tuple[int, Link]] = []

    def _lay_out(self) -> None:
        tools, memory = self.prompt.tools, self._state.memory
        layout = None
        if tools:
            layout = tools.stable if not self.hands_off and self.paused.isdisjoint(tools.edits) else tools.sent
        self.chain = Chain(self._api, self.prompt, self._caller.account, layout)
        self.reuse = Reuse(self.chain, memory.links, self.now)
        self.watch = DriftWatch(self.chain, memory, self._caller.id, self._thread, self.now)

    def keys(self) -> list[bytes]:
        """All that a shared store may know about this request."""
        families = family_keys(self.chain) if self._learns else []
        return [*self.reuse.keys(), *self.watch.keys(), *families, *self._pauses.keys()]

    def make_plan(self, fetched: dict[bytes, Record] | None) -> Plan:
        state, settings = self._state, self._settings
        with state.lock:
            if fetched:
                state.memory.refresh(fetched)
                known, self.paused = self.paused, self._pauses.paused()
                if self.paused != known:
                    self._lay_out()
            sites = Sites(self.chain, settings.respell_strings and "respelled" not in self.paused)
            self.reuse.recall()
            self.watch.recall()
            if self._learns:
                self.cuts = find_cuts(self.reuse, sites, state.ledger)
            if self._candidates:
                self.findings = state.steadiness.unsteady(self._candidates)

        if self.hands_off:
            self.plan = plan_unedited(self.chain, "observe")
        else:
            try:
                self.plan = plan_edits(self.reuse, self.cuts, sites, settings, self.paused, self.session)
            except UnreadableError as error:  # a block that was to be marked repeats a key
                self.step_aside(error.args[0])
                return self.make_plan(None)
        self._announce()
        return self.plan

    def _announce(self) -> None:
        chain, live, sought, in_flight = self.chain, self.reuse.live, self.reuse.sought, self._state.in_flight
        points = sought if chain.rules.style == "automatic" else self.plan.write_points
        self.announced = [chain.link(at) for at in points if at > live]
        if in_flight:
            self._being_written = max([at for at, link in sought.items() if link in in_flight], default=-1)
        in_flight.update(self.announced)

    def withdraw(self) -> None:
        """The request is in flight no longer."""
        self._state.in_flight.difference_update(self.announced)
        self.announced = ()

    def step_aside(self, reason: str) -> None:
        """The original goes on after all, so the plan has to be made again."""
        self.withdraw()
        self.hands_off = reason
        self._lay_out()

    def admit(self) -> list[Finding]:
        """A 2xx has started, so the request may teach us. Return the findings to warn of."""
        plan = self.plan
        self._counted = [] if self.reuse.routine else self.cuts
        visits = {cut.position: cut.visit for cut in self._counted} if self._counted else {}
        self.withdraw()
        with self._state.lock:
            busy = self.watch.commit(self.writes)
            self._followed = record(self.reuse, plan.write_points, plan.chooser, visits, busy)
            if plan.edits:
                self._pauses.accepted(plan.edits, self.writes)
            return self._state.steadiness.commit(self._candidates) if self._candidates else []

    def pause(self, refused: tuple[str, ...]) -> str:
        with self._state.lock:
            return self._pauses.refused(refused, self.writes)

    def conclude(self, usage: Usage) -> Diagnosis:
        """`usage` must be consistent."""
        plan = self.plan
        diagnosis = diagnose(
            usage, self.reuse, self.watch, plan.write_points, plan.chooser, self._being_written, self.findings
        )
        with self._state.lock:
            if self._counted or self._followed:
                learn(self.reuse, self._counted, self._followed, usage, self._state.ledger, self.writes)
            correct(self.reuse, usage, plan.write_points, missed=diagnosis.cause == "provider")
            self.watch.branch.tokens = 0 if usage.several_passes else usage.input or 0
        return diagnosis

    def long_write(self, usage: Usage) -> int:
        """How much of the write had the longer lifetime, for a provider that does not say."""
        points, write = self.plan.write_points, usage.write or 0
        long_end = max((at for at, lifetime in points.items() if lifetime >= LONG_TTL), default=-1)
        if long_end < 0 or long_end == max(points):
            return 0 if long_end < 0 else write
        return min(write, max(0, self.reuse.tokens(long_end, usage)[0] - (usage.read or 0)))

    def for_the_store(self) -> Writes:
        self.writes.records.update((LINK + self.chain.link(at), link) for at, link in self.reuse.written.items())
        return self.writes
