"""The calls that run an engine. They are the same on a local store and on a remote one."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Unpack

from manifold.engines.protocol import Engine, Prompt
from manifold.runs import runner
from manifold.runs.runner import GenerateOptions, Layers
from manifold.schemas.exchanges import Run
from manifold.schemas.literals import CapturePolicy
from manifold.schemas.mounts import Mounts
from manifold.schemas.states import Ref

if TYPE_CHECKING:
    from manifold.runs.store_protocol import RunStore


class EngineCalls:
    def capture(
        self: "RunStore",
        engine: Engine,
        prompts: str | Iterable[Prompt],
        layers: Layers = None,
        policy: CapturePolicy = "last",
        *,
        names: str | Iterable[str | None] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[Run]:
        """Have the engine read each prompt, and store its States, text and tokens.

        `layers` is a number, a list or "all"; the default is the engine's, usually the last.
        A name goes to its prompt's deepest State.
        """
        return runner.capture(self, engine, prompts, layers, policy, names, progress)

    def generate(
        self: "RunStore",
        engine: Engine,
        prompt: Prompt,
        mount: Mounts = (),
        *,
        conversation: str | None = None,
        parent: Ref | None = None,
        name: str | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Run:
        """Generate a reply, with any number of States mounted, and record it all.

        `prompt` is raw text or chat messages; with `conversation`, text is the user's next turn
        in it. A mount is a ref, a Mount, an offer or a plan from `recall`, or a fitted adapter.
        Raises Unverified, after recording, unless the engine's count proves every mount.
        """
        return runner.generate(self, engine, prompt, mount, conversation, parent, name, options)
