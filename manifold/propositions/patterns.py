"""The notation of the extractor's rules, and the classes of English words that they share.

Rules match a normalised sentence. "Oh, we WON'T go!" becomes " oh , we will not go ": lower case,
contractions undone, and a space on each side of every word and mark.
"""

import re

import regex

# What a sentence does shows early, and a bound here is a bound on every rule's cost.
_READ_CHARACTERS = 480
_TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"\u2014\u2014")
_TOKEN = regex.compile(
    r"(?<=\w ?)'(?:s|m|d|re|ve|ll)\b|\w+(?:[-./]\w+|'t\b)*(?:\+\+|#)?|[,;:\"=(\u2014]| - "
)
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


def normalize(sentence: str) -> str:
    """Return the start of a sentence in the form that the rules match."""
    tokens = _TOKEN.findall(sentence[:_READ_CHARACTERS].translate(_TYPOGRAPHY).lower())
    words = " ".join([_SPELLED_OUT.get(token, token) for token in tokens]).replace("n't", " not")
    return _IS.sub(r" \1 is", f" {words} ").replace(" let 's ", " let us ")


def any_of(words: str) -> str:
    """Build a pattern for one of the listed words. An underscore joins the words of a phrase."""
    return f"(?:{'|'.join(word.replace('_', ' ') for word in words.split())})"


def gap(most: int) -> str:
    """Build a pattern for a space and up to `most` words of the same clause."""
    return f" (?:{WORD} ){{0,{most}}}?"


class Patterns:
    """Regular expressions over whole words of a normalised sentence. Call it to find a match.

    In a pattern, ^ and $ stand for the two ends of the sentence.
    """

    def __init__(self, *patterns: str) -> None:
        whole = [pattern.replace("$", r"(?= \Z)") for pattern in patterns]
        opening = [pattern[1:] for pattern in whole if pattern.startswith("^")]
        anywhere = [pattern for pattern in whole if not pattern.startswith("^")]
        self._opening, self._anywhere = (
            re.compile(f" (?:{'|'.join(group) or '(?!)'})(?= )") for group in (opening, anywhere)
        )

    def __call__(self, words: str) -> re.Match[str] | None:
        return self._opening.match(words) or self._anywhere.search(words)


# Classes of English words.

BE = any_of("is are was were")
MODAL = any_of("can could may might must shall should will would")
AUXILIARY = f"(?:{BE}|{MODAL}|am|do|does|did|has|have|had)"
SUBJECT = any_of("i we you he she it they")
WH_WORD = any_of("whether why how what which who where when")
DETERMINER = any_of("the a an this that these those my our your his her its their every each all")
SUBORDINATOR = any_of(
    """if when whenever because since although though even_though while unless until once after
    before whereas as_long_as"""
)
ADVERBS = (
    "(?:"
    + any_of(r"\w+ly just also now still then all both already always never not even ever first")
    + " ){0,3}"
)
"""Up to three adverbs, each with the space after it."""

PAST = any_of(
    r"""\w{2,}[^e\W]ed was were had did went got took made came saw found gave told said felt
    bought brought ran met won lost wrote began broke built kept left sent spent fell grew drew
    drove flew ate sang taught caught heard held paid sat stood threw became rose shot sold"""
)
"""Past tenses. Many are participles too, so a rule must look at what precedes them."""

ACTION = any_of(
    """add adjust apply ask assign attach avoid back be begin bring build call cancel change check
    choose clean clear close collect commit compare compute configure confirm consider contact copy
    create define delete deploy describe disable do document double-check download draft drop edit
    email enable ensure explain export fetch figure fill find finish fix focus follow forget
    gather generate get give go grab handle hold ignore import include inform insert inspect
    install keep launch leave let list load lock log look make mark measure meet merge move notify
    open pass pay pick ping plot prepare print provide pull push put read rebuild record refrain
    reject remember remind remove rename repeat replace reply report rerun reset restart retry
    return review run save schedule see send set share show sign skip start stay stop store submit
    summari[sz]e switch take talk tell test think try turn update upgrade upload use validate verify
    wait watch work write"""
)
"""Verbs that commonly open a command."""

LABEL = any_of(
    """(?:nick|code|sur|user|host|pen_|stage_)?names? code_?words? pass(?:word|phrase|code)s?
    code_phrase safe_?word secret_(?:word|phrase) keyword call_?sign alias(?:es)? handle symbols?
    signal cue shorthand abbreviation acronym label tag title identifier id emblem mascot"""
)
PERSON = any_of(
    """(?:grand|step|god)?(?:mother|father|parent|child|son|daughter|ma|pa)s? mom mum dad children
    (?:sister|brother)s?(?:-in-law)? siblings? twins? wife husband spouse partners? fianc[eé]e?
    (?:girl|boy)?friends? aunt uncle cousins? niece nephew neighbou?rs? (?:room|team|class)mates?
    colleagues? co-?workers? boss manager supervisor advis[eo]r mentor coach
    teacher student pet dog cat puppy
    assistant (?:co-?)?(?:author|founder|owner|maintainer)s? lead leader head chair(?:man|person)?
    director president captain members? reviewer editor designer expert sponsor delegate contact
    collaborators? employer employee client landlord ceo cto"""
)
PART = any_of(
    """parts? components? sub(?:set|class|type|module|system|project)s? super(?:set|class)
    fork branch descendants? ancestors? successor predecessor replacement derivative variant
    version port clone copy wrapper front-?end back-?end extension dependency prerequisite
    subsidiary division offshoot spin-?off counterpart sequel capital home source root basis base
    reminder gift present keepsake memento tribute token fine-tune continuation implementation"""
)
