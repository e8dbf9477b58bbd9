"""What neither the file nor the user has said, and a command that would say it."""

import shlex
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

from manifold import validation
from manifold.codecs.arrays import ArrayFile, LazyArray
from manifold.errors import InvalidInput
from manifold.schemas.ingest import ARRAY_OPTIONS, IngestOptions

T = TypeVar("T")

_FAMILIES_SHOWN = 12
_ROUNDS = 10


class UnclearOption(InvalidInput):
    """With the answer that the file points to. It is only ever offered, never acted on."""

    def __init__(self, question: str, **answer: object) -> None:
        super().__init__(question)
        self.answer = answer


class MissingOption(UnclearOption):
    """Only the user knows, so the command has a placeholder.

    `trial` stands in while the next question is found. Without one, that depends on the answer.
    """

    def __init__(self, question: str, option: str, trial: object = None, **answer: object) -> None:
        super().__init__(question, **answer, **{option: trial})
        self.option = option


def settled(
    plan: Callable[[IngestOptions], T], options: IngestOptions, contents: ArrayFile, path: str
) -> T:
    """The plan, or else the open questions at once, with a command that answers them."""
    questions: list[str] = []
    unknown: list[str] = []
    for _ in range(_ROUNDS):
        try:
            result = plan(options)
        except UnclearOption as unclear:
            questions.append(str(unclear))
            options = options.model_copy(update=unclear.answer)
            if isinstance(unclear, MissingOption):
                unknown.append(unclear.option)
                if unclear.answer[unclear.option] is None:
                    break
        except InvalidInput as problem:
            if not questions:
                raise type(problem)(f"{problem} {inventory(contents)}") from None
            if not {*unknown} - {"model"}:  # No trial is to blame, so no command would work.
                raise UnclearOption(
                    f"{inventory(contents)} {' '.join(questions)} {problem}"
                ) from None
            break
        else:
            if not questions:
                return result
            break
    blanks = {name: name.upper() for name in unknown}
    step = f"Fill in {', '.join(blanks.values())}" if blanks else "Check that this is true of it"
    offer = f"{step}, and run: `{_command(path, options.model_copy(update=blanks))}`"
    raise UnclearOption(f"{inventory(contents)} {' '.join(dict.fromkeys(questions))} {offer}")


def inventory(contents: ArrayFile) -> str:
    families: defaultdict[str, list[LazyArray]] = defaultdict(list)
    for array in contents.arrays:
        families[array.family].append(array)
    ordered = sorted(families.values(), key=lambda family: not family[0].is_float)
    shown = [_family(family) for family in ordered[:_FAMILIES_SHOWN]]
    if len(families) > len(shown):
        shown.append(f"{len(families) - len(shown):,} more")
    return f"This {contents.format} file holds {'; '.join(shown) or 'no arrays'}."


def _family(family: list[LazyArray]) -> str:
    first, last = family[0], family[-1]
    form = f"{validation.quoted(list(first.shape))} {first.dtype}"
    if len(family) == 1:
        return f"{validation.quoted(first.key)} {form}"
    keys = f", {validation.quoted(first.key)} to {validation.quoted(last.key)}" * (
        first.key != last.key
    )
    which = "each" if all(array.shape == first.shape for array in family) else "the first"
    return f"{validation.quoted(first.family)} ({len(family):,} arrays{keys}), {which} {form}"


def _command(path: str, options: IngestOptions) -> str:
    words = ["manifold", "ingest", f"./{path}" if path.startswith("-") else path]
    for name in ("model", "as_model", "layer", *ARRAY_OPTIONS):
        if (value := getattr(options, name)) is not None:
            words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words)
