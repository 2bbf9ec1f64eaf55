"""One readable request through the stages: look up, detect, stabilize, remember, diagnose."""

from hashlib import sha256

from . import _caller
from ._apis.base import Api
from ._detectors import volatile
from ._detectors.diagnosis import Diagnosis, diagnose
from ._detectors.drift import DriftWatch
from ._detectors.in_flight import InFlight
from ._detectors.reuse import Reuse
from ._detectors.steadiness import Steadiness
from ._placement.cuts import Cut, family_keys, find_cuts, learn
from ._plan import Plan, plan_edits, plan_unedited, sites_for
from ._prompt.chain import Chain
from ._prompt.model import Prompt
from ._response.usage import Usage
from ._result import Finding
from ._settings import Headers, Settings
from ._stabilizers.refusals import Pauses
from ._stores.memory import Memory
from ._stores.records import Link, Record, Writes


class State:
    """What one middleware remembers. `memory.lock` guards all of it."""

    def __init__(self) -> None:
        self.memory = Memory()
        self.in_flight = InFlight()
        self.steadiness = Steadiness()


class Analysis:
    def __init__(
        self,
        settings: Settings,
        state: State,
        api: Api,
        prompt: Prompt,
        path: str,
        headers: Headers,
        caller: _caller.Caller,
        hands_off: str | None,
    ) -> None:
        """`hands_off` is the reason, if there is one already, to only observe."""
        self._settings, self._state, self._api, self._caller = settings, state, api, caller
        self.now = now = settings.clock()
        self.prompt = prompt
        self.session = _caller.session_id(headers, prompt.fields)
        self._thread = None
        if self.session is None:
            identity = sha256(caller.id + prompt.history.digest(min(1, len(prompt.history.blocks)))).digest()
        else:
            identity = _caller.digest(self.session)
            self._thread = _caller.digest(self.session, _caller.subagent_id(headers))[:12]
        self.affinity_key = identity[:16].hex()

        self.hands_off = hands_off or (
            "follow_up_must_match" if api.follow_ups_must_match(prompt.fields, headers) else None
        )
        self.arm = None
        if settings.holdout and not self.hands_off:
            self.arm = "holdout" if int.from_bytes(identity[-6:]) < settings.holdout * 2**48 else "treated"
            self.hands_off = "holdout" if self.arm == "holdout" else None

        self._pauses = Pauses(path, prompt.requested_model, caller.id, now)
        with state.memory.lock:
            self.paused = self._pauses.paused(state.memory)
        self._lay_out()
        self.plan = Plan()
        self.findings: tuple[Finding, ...] = ()
        self.writes = Writes()
        self._candidates = volatile.current((f for each in prompt.system.blocks for f in each.findings), now)
        self._cuts: list[Cut] = []
        self._followed: list[tuple[int, Link]] = []
        self._announced: list[bytes] = []
        self._being_written = -1

    def _lay_out(self) -> None:
        tools = self.prompt.tools
        layout = None
        if tools:
            layout = tools.sent if self.hands_off or self.paused.intersection(tools.edits) else tools.stable
        self.chain = Chain(self._api, self.prompt, self._caller.account, layout)
        self.reuse = Reuse(self.chain, self.now)
        self.watch = DriftWatch(self.chain, self._caller.id, self._thread, self.now)

    @property
    def _learns(self) -> bool:
        return self._settings.placement == "adaptive" and self.prompt.rules.style != "automatic"

    def keys(self) -> list[bytes]:
        """All that a shared store may know about this request."""
        families = family_keys(self.reuse) if self._learns else []
        return [*self.reuse.keys(), *self.watch.keys(), *families, *self._pauses.keys()]

    def make_plan(self, fetched: dict[bytes, Record] | None) -> Plan:
        state, memory = self._state, self._state.memory
        with memory.lock:
            if fetched:
                memory.refresh(fetched)
                known, self.paused = self.paused, self._pauses.paused(memory)
                if self.paused != known:
                    self._lay_out()
            sites = sites_for(self.chain, self._settings, self.paused)
            self.reuse.recall(memory)
            self.watch.recall(memory)
            self._cuts = find_cuts(self.reuse, sites, memory) if self._learns else []
            if self._candidates:
                self.findings = state.steadiness.unsteady(self._candidates)

        if self.hands_off:
            self.plan = plan_unedited(self.chain, "observe")
        else:
            self.plan = plan_edits(self.reuse, self._cuts, sites, self._settings, self.paused, self.session)
        self._announce()
        return self.plan

    def _announce(self) -> None:
        reuse, chain = self.reuse, self.chain
        automatic = self.prompt.rules.style == "automatic"
        unread = [at for at in {*reuse.links, *reuse.new_positions(), *chain.turn_ends(1)} if at > reuse.live]
        self._announced = [
            chain.link(at) for at in (unread if automatic else self.plan.write_points) if at > reuse.live
        ]
        with self._state.memory.lock:
            self._being_written = self._state.in_flight.deepest(chain, [*unread, *self.plan.write_points])
            self._state.in_flight.enter(self._announced)

    def withdraw(self) -> None:
        """The request is in flight no longer."""
        if self._announced:
            with self._state.memory.lock:
                self._state.in_flight.leave(self._announced)
            self._announced = []

    def fall_back(self) -> None:
        """Our edits were refused, and the original goes on instead."""
        self.withdraw()
        self.hands_off = "refused"
        self._lay_out()

    def admit(self) -> list[Finding]:
        """A 2xx has started, so the request may teach us. Return the findings to warn of."""
        memory, plan = self._state.memory, self.plan
        visits = {cut.position: cut.visit for cut in self._cuts}
        with memory.lock:
            self._followed = self.reuse.commit(memory, self.writes, plan.write_points, plan.chooser, visits)
            self.watch.commit(memory, self.writes)
            if plan.edits:
                self._pauses.accepted(plan.edits, memory, self.writes)
            return self._state.steadiness.commit(self._candidates) if self._candidates else []

    def pause(self, refused: tuple[str, ...]) -> str:
        with self._state.memory.lock:
            return self._pauses.refused(refused, self._state.memory, self.writes)

    def conclude(self, usage: Usage) -> Diagnosis:
        plan, memory = self.plan, self._state.memory
        diagnosis = diagnose(usage, self.reuse, self.watch, plan.write_points, plan.chooser, self._being_written)
        trusted = Usage() if usage.inconsistent else usage
        with memory.lock:
            if self._learns:
                learn(self.reuse, self._cuts, self._followed, trusted, memory, self.writes)
            self.reuse.correct(trusted, plan.write_points, missed=diagnosis.cause == "provider")
            self.watch.branch.tokens = 0 if usage.several_passes else trusted.input or 0
        return diagnosis
