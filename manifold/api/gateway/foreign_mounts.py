"""Notice a mount that Manifold did not make, around a request that asks for none."""

from manifold.api.gateway.request_context import RequestContext
from manifold.api.gateway.upstream import EngineStatus, Upstream
from manifold.engines.vllm.client import Json
from manifold.engines.vllm.mounts import foreign_mount


class ForeignMountCheck:
    """Taints one request if the engine has a mount. The caller holds the engine's lock throughout.

    A root says that nothing came before it, so for a request that may be one the engine is asked
    afresh on both sides. For any other, a mount is only a warning, and a recent answer will do.

    The engine does not say which requests took a mount, so one that comes and goes within a request
    is not seen.
    """

    def __init__(self, upstream: Upstream, context: RequestContext, status: EngineStatus) -> None:
        self._upstream = upstream
        self._context = context
        self._status = status
        self._may_be_root = context.may_be_root()
        self._before: Json | None = None

    async def before(self) -> None:
        """Look before the request goes to the engine."""
        if self._may_be_root:
            self._before = await self._upstream.injection_status(fresh=True)
            self._context.taint(foreign_mount(self._before or {}))
        else:
            self._context.taint(self._status.foreign_mount)

    async def after(self) -> None:
        """Look again once it has a reply. An engine without dev mode has no mount to tell of."""
        if self._before == {} or not (self._may_be_root or self._status.reports_mounts):
            return
        after = await self._upstream.injection_status(fresh=self._may_be_root)
        self._context.taint(foreign_mount(after or {}, self._before))
        if self._may_be_root and None in (self._before, after):
            self._context.doubt_mount()
