"""One spelling of a sentence for the rules to read, and the notation in which they are written.

"Oh, we WON'T go!" is spelled " oh , we will not go ": lower case, contractions undone, and a
space on each side of every word and mark.
"""

import re

import regex

# What a sentence does shows early, and a bound here is a bound on every rule's cost.
_READ_CHARACTERS = 480
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"\u2014\u2014")
_TOKEN = regex.compile(r"(?<=\w ?)'(?:s|m|d|re|ve|ll)\b|\w+(?:[-./]\w+|'t\b)*|[,;:\"=(\u2014]| - ")
_SPELLED_OUT = {
    "'m": "am",
    "'re": "are",
    "'ve": "have",
    "'ll": "will",
    "'d": "would",
    "can't": "can not",
    "cannot": "can not",
    "won't": "will not",
    "shan't": "shall not",
    "ain't": "is not",
    "dont": "do not",
    "gonna": "going to",
    "gotta": "got to",
    "wanna": "want to",
    "dunno": "do not know",
    "\u2014": "-",
    " - ": "-",
}
# After any other word, 's may be a possessive.
_IS = re.compile(r" (it|that|there|here|he|she|what|who|where|how|why|everything|name) 's(?= )")

WORD = r"[^ ,;:\-][^ ]*"
"""Any word, but not a mark that ends a clause."""


def spelled(sentence: str) -> str:
    tokens = _TOKEN.findall(sentence[:_READ_CHARACTERS].translate(_TYPOGRAPHY).lower())
    words = " ".join([_SPELLED_OUT.get(token, token) for token in tokens]).replace("n't", " not")
    return _IS.sub(r" \1 is", f" {words} ").replace(" let 's ", " let us ")


def any_of(words: str) -> str:
    """A pattern for one of the listed words. An underscore joins the words of a phrase."""
    return f"(?:{'|'.join(word.replace('_', ' ') for word in words.split())})"


def gap(most: int) -> str:
    """A pattern for a space and up to `most` words of the same clause."""
    return f" (?:{WORD} ){{0,{most}}}?"


class Cues:
    """Patterns over whole words of a spelled sentence. ^ and $ stand for its two ends."""

    def __init__(self, *patterns: str) -> None:
        whole = [pattern.replace("$", r"(?= \Z)") for pattern in patterns]
        opening = [pattern[1:] for pattern in whole if pattern.startswith("^")]
        anywhere = [pattern for pattern in whole if not pattern.startswith("^")]
        self._opening, self._anywhere = (
            re.compile(f" (?:{'|'.join(group) or '(?!)'})(?= )") for group in (opening, anywhere)
        )

    def __call__(self, words: str) -> re.Match[str] | None:
        return self._opening.match(words) or self._anywhere.search(words)
