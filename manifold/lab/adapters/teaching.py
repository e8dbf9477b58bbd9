"""Pairs that the engine collects: a place without a context, and the same tokens with it."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from manifold import validation
from manifold.engines.protocol import Prompt
from manifold.engines.torch import TorchEngine
from manifold.errors import Incompatible, InvalidInput
from manifold.lab.adapters import datasets, prompt_items
from manifold.lab.adapters.records import Pairs, PairsProvenance
from manifold.schemas.adapters import AdapterSite
from manifold.schemas.base import validated
from manifold.schemas.tensors import Array

if TYPE_CHECKING:
    from manifold.engines.torch.adapter_hooks import HookPoint
    from manifold.engines.torch.decoder import Decoder


class _Lesson(NamedTuple):
    plain: list[int]
    teacher: list[int]
    shared: int
    """How many tokens at the end of both make pairs."""
    group: str


def pairs_from_prompts(
    engine: TorchEngine,
    prompts: prompt_items.Items,
    *,
    context: Prompt | None = None,
    layer: int | None = None,
    module: str | None = None,
    chat: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Pairs:
    """X under each plain prompt, and Y under the same prompt after its context. No State is made.

    With a `module`, X is that projection's input and Y its output, at each token that the two
    share. With a `layer`, both are residuals, from the last prompt token on. A `target` is read
    after both prompts. `chat` sends a text prompt as a user's message.
    """
    point, site = _place(engine, layer, module)
    from manifold.engines.torch import teacher_forcing

    fields = {"site": site, "loaded_from": loaded_from(engine), "context": context}
    about = validated(PairsProvenance, made_from="prompts", sources=[], **fields)
    groups: dict[str, str] = {}
    lessons, sources = {}, []
    for where, item in prompt_items.read_items(prompts).items():
        with prompt_items.at(where):
            plain = prompt_items.plain(item, chat)
            teacher = prompt_items.taught(plain, item.context or about.context)
            lessons[where] = _lesson(
                point, plain, teacher, item.target, prompt_items.group_of(item, plain, groups)
            )
        sources.append(item.model_dump(exclude_none=True) | {"prompt": plain})
    shared = sum(lesson.shared for lesson in lessons.values())
    datasets.require_room(shared * (point.widths[0] + 2 * point.widths[1]))

    parts = []
    for where, lesson in lessons.items():
        with prompt_items.at(where):
            x, untouched = teacher_forcing.around(point, lesson.plain)
            _, y = teacher_forcing.around(point, lesson.teacher)
        ends = range(len(lesson.plain) - lesson.shared + 1, len(lesson.plain) + 1)
        x, y, untouched = (rows[-lesson.shared :].copy() for rows in (x, y, untouched))
        keys = [key_of(lesson.plain[:end]) for end in ends]
        parts.append(datasets.Part(x, y, untouched, lesson.group, keys))
        if progress:
            progress(len(parts), len(lessons))
    return datasets.joined(parts, about.model_copy(update={"sources": sources}))


def untouched(
    engine: object, x: Array, layer: int | None, module: str | None
) -> tuple[AdapterSite, Array]:
    """The place, and what the model as it is makes of each row there."""
    point, site = _place(engine, layer, module)
    from manifold.engines.torch import teacher_forcing

    if x.shape[1] != point.widths[0]:
        raise Incompatible(
            f"X is {x.shape[1]:,} wide, and {site} takes {point.widths[0]:,}. Check the place."
        )
    return site, datasets.single(teacher_forcing.projected(point, x)) if module else x


def loaded_from(engine: object) -> str | None:
    """What loads the same model again. A name alone may be a stranger's on the hub."""
    if not isinstance(engine, TorchEngine):
        return None
    decoder = decoder_of(engine)
    if (source := str(decoder.model.name_or_path)) != decoder.card.model:
        return None
    return os.path.realpath(source) if os.path.isdir(source) else source  # noqa: PTH112


def key_of(tokens: list[int]) -> int:
    """An activation follows from the tokens up to it."""
    return datasets.number(np.array(tokens, "<i8").tobytes())


def decoder_of(engine: object) -> "Decoder":
    if not isinstance(engine, TorchEngine):
        raise Incompatible(
            f"That needs the inside of a model, which {validation.quoted(engine)} does not give. "
            "Pass manifold.TorchEngine(model)."
        )
    return engine._decoder


def _place(
    engine: object, layer: int | None, module: str | None
) -> tuple["HookPoint", AdapterSite]:
    decoder = decoder_of(engine)
    if (layer is None) == (module is None):
        raise InvalidInput("Give either a layer, for the residual stream, or a module.")
    from manifold.engines.torch.adapter_hooks import HookPoint

    point = HookPoint.of(decoder, layer, module)
    return point, AdapterSite(
        model=decoder.card.model, layer=point.layer, module=module, transposed=point.is_transposed
    )


def _lesson(
    point: "HookPoint", prompt: Prompt, taught: Prompt, target: str | None, group: str
) -> _Lesson:
    from manifold.engines.torch import teacher_forcing

    plain, start = teacher_forcing.encode(point.decoder, prompt, target)
    teacher, _ = teacher_forcing.encode(point.decoder, taught, target)
    common = datasets.common_ending(plain, teacher)
    # A text's first token is an attention sink, and the teacher's copy of it is not.
    first = max(start - 1, 1) if point.projection is None else 1
    if (shared := min(common, len(plain) - first)) < 1:
        raise InvalidInput(
            "With and without the context it has no last token in common, but for its first. "
            "Lengthen the prompt, add a target, or end the context with a line break."
        )
    return _Lesson(plain, teacher, shared, group)
