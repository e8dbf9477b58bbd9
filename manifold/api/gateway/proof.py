"""One mount on the gateway's engine, from making it to the verdict. These calls block."""

import uuid

from manifold.api.gateway.passage import Passage
from manifold.api.gateway.upstream import Upstream
from manifold.engines.protocol import Count
from manifold.engines.vllm import abilities, deposits
from manifold.engines.vllm.custody import Mounted
from manifold.runs.mounting import Prepared
from manifold.schemas.mounts import unverified


class Proof:
    def __init__(self, upstream: Upstream, prepared: Prepared) -> None:
        abilities.require_mountable([prepared.write])
        self._engine = upstream.engine
        self._custody = upstream.custody
        self._prepared = prepared
        self._mounted: Mounted | None = None
        self._receipt = uuid.uuid4().hex
        self.was_tried = False
        """A request that is refused before that leaves no receipt."""

    def headers(self) -> list[tuple[str, object]]:
        source = self._prepared.source.id
        return [("x-manifold-mounted", source), ("x-manifold-receipt", self._receipt)]

    def mount(self) -> None:
        self.was_tried = True
        self._mounted = self._custody.mount(self._prepared.write, self._prepared.card.model)

    def conclude(self, passage: Passage, failure: str) -> None:
        """Count, unmount and write the report. `failure` explains a reply that is not whole."""
        count, warnings = Count(None), []
        try:
            if self._mounted:
                if not passage.is_whole():
                    self._mounted.settle()
                count, warnings = self._mounted.count(), self._mounted.warnings
        finally:
            warnings = list(dict.fromkeys(warnings + self._custody.undo_or_warn()))
        passage.warnings += warnings
        requests = list(passage.requests().values())
        if not requests:
            count = Count(count.applied, f"There was no reply. {failure}")
        sampled = passage.reply.sampled()
        if self._prepared.write.positions == "all" and count.applied not in (None, 0, sampled):
            sampled = self._sampled_by_deposits(requests, passage.earlier_deposits or []) or sampled
        report = self._prepared.report(requests, sampled, count, warnings)
        if not passage.is_whole() and not count.doubt and report.shortfall():
            doubt = f"The reply was cut short, so the engine's count proves nothing. {failure}"
            report = self._prepared.report(requests, sampled, Count(count.applied, doubt), warnings)
        passage.report = report.model_copy(update={"id": self._receipt})

    def require_verified(self, passage: Passage) -> None:
        if passage.report and (reason := passage.report.shortfall()):
            raise unverified(self._prepared.source.id, reason, [self._receipt])

    def _sampled_by_deposits(self, requests: list[str], earlier: list[str]) -> int | None:
        """Rejected speculative drafts are sampled at too, and only a deposit counts them."""
        engine = self._engine
        found = deposits.wait_for(engine.captures, requests, engine._deposit_timeout, earlier)
        counts = [deposit.sampled for each in found.values() for deposit in each]
        return sum(filter(None, counts)) if len(counts) == len(requests) and all(counts) else None
