"""The names in a Hugging Face model's output, which say what an array is in any file."""

from dataclasses import replace

from manifold.codecs.arrays import ArrayFile, LazyArray


def interpreted(contents: ArrayFile) -> ArrayFile:
    found = [replace(a, site="final_norm") if is_last_state(a) else a for a in contents.arrays]
    return replace(contents, arrays=found)


def is_last_state(array: LazyArray) -> bool:
    return array.key.rpartition("/")[2] == "last_hidden_state"


def is_hidden_state(array: LazyArray) -> bool:
    """One of the tuple `hidden_states`, each of which is [batch, tokens, width]."""
    is_named = f"/{array.family}".endswith("/hidden_states/*")
    return is_named and len(array.numbers) == 1 and len(array.shape) == 3


def blocks(contents: ArrayFile, array: LazyArray) -> int | None:
    """If the array is from such a tuple, and that has no gaps: the embedding, then each block."""
    if not is_hidden_state(array):
        return None
    numbers = sorted(each.numbers[0] for each in contents.arrays if each.family == array.family)
    return len(numbers) - 1 or None if numbers == list(range(len(numbers))) else None
