"""The words that recall's rules know, in lists, and a dictionary of parts of speech."""

import functools
import re

from manifold.propositions import patterns, tables, terms


def _words(listed: str) -> frozenset[str]:
    return frozenset(listed.split())


terms_of = terms.of_word


def terms_in(listed: str) -> frozenset[str]:
    return frozenset().union(*map(terms_of, listed.split()))


# Grammar.

OWN = _words("my our")
THEIRS = _words("his her their your")
DETERMINERS = OWN | THEIRS | _words("the a an this that these those its every each another")
FIRST_PERSON = OWN | _words("i we me us mine ours myself")
SUBJECTS = _words("i we you he she it they")
POINTING = _words("it he she they him them his her its their")
"""Pronouns that point back at something said before."""
BE = _words("am is are was were be been being")
AUXILIARIES = BE | _words(
    "do does did has have had can could may might must shall should will would"
)
PREPOSITIONS = _words(
    """about above across after against around as at before behind below beside between by during
    for from in inside into near of off on onto opposite outside over since through to under until
    via with without"""
)
BEFORE_A_NOUN = DETERMINERS | PREPOSITIONS | _words("'s most many some other all both")
ADVERBS = _words(
    """actually already also always apparently basically currently definitely even ever finally
    generally just longer mainly mostly never no normally not now officially often only originally
    previously probably really recently sometimes still then today typically usually btw fyi
    imo lol tbh"""
)

FOREIGN = _words(
    """al como cómo cual cuál cuando cuándo cuánto de del donde dónde el en es está la las los mi
    mis que qué quien quién se un una y das dem den der die ein eine habe ich ist mein meine meinem
    meinen meiner sind und wann welche welcher welches wer wie wo ce combien comment des du est et
    je le les ma mes mon où quand quel quelle qui quoi che chi di dove il mia mio qual quale si è da
    e meu minha o onde é het hoe ik mijn waar wanneer wat"""
)
"""The commonest function words of some other languages."""

# What a question may say, and its answer leave out.

LIGHT_VERBS = terms_in(
    "use own go get take keep put come make turn need plan decide agree choose cause due"
)
FRAMING = terms_in(
    """actual actually anyway approximately current currently daily exact exactly full latest main
    monthly new normal normally nowadays present regular roughly today usual usually weekly yearly
    annual kind sort type thing right recent recently remember remind know tell say mention like
    old previous former original originally total balance amount"""
)
ONESELF = terms_in("team company family house home household firm")
"""What a speaker owns things through: "our company's deadline" is our deadline."""
SAYING = terms_in(
    """say tell recommend suggest advise propose mention give come make pick choose write draft
    calculate work figure estimate reckon think recommendation suggestion advice earlier idea
    find spot diagnose wrong"""
)
"""How a question refers to what the assistant did."""

ACTIVITIES = terms_in("hobby job goal plan task project role passion pastime chore priority")
"""What a thing that one does can be, as in "My hobby is knitting"."""

# Values.

NUMBERS = _words(
    """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety
    hundred thousand million dozen half once twice twins first second third fourth fifth sixth
    seventh eighth ninth tenth"""
)
DAYS = terms_in(
    """monday tuesday wednesday thursday friday saturday sunday mon tue tues wed thu thurs fri
    january february march april june july august september october november december jan feb apr
    jun jul aug sep sept oct nov dec spring summer autumn winter christmas easter halloween
    tomorrow yesterday weekend weekday"""
)
HOURS = terms_in("morning afternoon evening night tonight noon midday midnight lunchtime dawn dusk")
TIME_UNITS = terms_in(
    "sec minute min hour hr day week fortnight month quarter year decade term semester"
)
COLOURS = _words(
    """amber aqua auburn azure beige black blond blonde blue bronze brown burgundy charcoal coral
    copper chestnut brunette platinum cobalt fuchsia
    cream crimson cyan emerald ginger gold golden gray green grey hazel indigo ivory khaki lavender
    lilac lime magenta maroon mauve mint mustard navy ochre olive orange peach pink plum purple red
    rust sage scarlet silver tan taupe teal terracotta turquoise violet white yellow"""
)
VERDICTS = _words(
    """bargain beast blast delight disaster dream gem hassle joke joy lifesaver menace mess
    nightmare pain problem saint shambles star state struggle wreck"""
)
"""Nouns that say how a thing is, and not what it is."""
_OCCUPATIONS = """
    accountant actor analyst architect artist baker barista builder carpenter cashier chef chemist
    barber hairdresser optician florist
    consultant dentist designer developer doctor electrician engineer farmer firefighter journalist
    lawyer lecturer librarian mechanic midwife musician nurse paramedic pharmacist photographer
    physiotherapist pilot plumber professor programmer researcher scientist solicitor surgeon
    teacher technician therapist translator vet waiter waitress writer
"""
OCCUPATIONS = terms_in(_OCCUPATIONS)
_PERSON = re.compile(
    f"{patterns.PERSON}|"
    + patterns.any_of(
        """baby boy buddy bloke everyone ex flatmates? girl gran granny grandad guy housemates?
        kids? lady man mates? nan people somebody someone tenants? woman"""
    )
)

ATTRIBUTES = {
    term: kind
    for kind, listed in {
        "naming": "name named called title",
        "supplier": "provider supplier carrier vendor service",
        "colour": "colour color shade",
        "identifier": "number address version",
        "sort": "brand breed flavor flavour make model species variety",
        "job": "job occupation profession career",
        "age": "age",
        "count": "dose dosage",
        "day": "date day month year",
        "hour": "time",
        "place": "city country town village place location",
    }.items()
    for term in terms_in(listed)
}
"""Nouns that an answer need not repeat, since its value shows them: "My tent is olive"."""

# Other words for the same thing. A line's words before a colon stand for each other, and those
# after it only suggest them.
_RELATED = """
    live reside: moved relocated based address
    job occupation profession career: work living promoted employed hired
    work employer: job employed hired joined
    old age: turned aged
    name called: renamed
    born birthday birth bday dob
    birthday: turns
    car: drive
    meat: vegan vegetarian
    allergy allergic
    start begin
    end finish expire
    leave depart
    buy purchase: order got
    cost price: pay paid charge spent
    pay: cost charge
    earn salary income wage: raise paid
    weigh weight
    mortgage: remortgaged
    address: moved
    rent: lease
    feed fed
    eat: feed fed vegan vegetarian
    tall height
    study: degree major
    marry wedding
    mum mom mother
    dad father
    grandma grandmother gran granny
    grandpa grandfather grandad
    kid child: son daughter
    sibling: brother sister
    partner spouse: wife husband girlfriend boyfriend
    boss manager supervisor
    doctor gp physician
    phone mobile cellphone: iphone
    computer: laptop macbook pc
    bike bicycle
    flat apartment
    house home
    holiday vacation
    film movie
    database db
    repo repository
    password passphrase passcode pw pwd
    reference ref
    appointment appt
    address addr
    medication medicine meds
    postcode zip
    television tv
    deadline due
    dose dosage
    colour color
    flavour flavor
    neighbour neighbor
    favourite favorite fave: prefer
    dog puppy
    cat kitten
"""
_DOER = re.compile(r"([a-z]{6,}?)(?:[eo]r|(?<=t)t)")
_GROUPS = [
    (terms_in(alike), terms_in(suggesting))
    for alike, _, suggesting in (line.partition(":") for line in _RELATED.strip().splitlines())
]
MEMBERS = {
    term: terms_in(members)
    for names, members in {
        "job occupation profession career": _OCCUPATIONS,
        "pet": "dog puppy cat kitten rabbit hamster parrot tortoise ferret goldfish lizard snake",
        "instrument": """piano keyboard organ guitar bass violin fiddle viola cello flute clarinet
            oboe bassoon saxophone sax trumpet trombone horn tuba drums harp ukulele
            banjo accordion""",
        "sport": """football soccer rugby cricket tennis squash badminton golf hockey basketball
            baseball netball volleyball padel""",
        "diet": "vegan vegetarian pescatarian keto",
    }.items()
    for term in terms_in(names)
}
"""The usual members of a few classes. "I play the cello" needs no word for "instrument"."""

MAKES = terms_in("iphone macbook")
"""Words that stand for a thing, and also say which one it is."""

MANY_VALUED = terms_in(
    """like love enjoy hate dislike own know speak play allergic visit want need read watch collect
    learn meet see buy try avoid friend hobby"""
)
"""What can be true of several things at once, so that a second value replaces nothing."""


@functools.lru_cache(maxsize=2**12)
def related(term: str) -> frozenset[str]:
    """Return a term, with the others that an answer may have in its place."""
    groups = (alike | suggesting for alike, suggesting in _GROUPS if term in alike)
    doing = _DOER.fullmatch(term)  # A supervisor is whoever supervises.
    return frozenset({term, doing[1] if doing else term}).union(MEMBERS.get(term, ()), *groups)


@functools.lru_cache(maxsize=2**16)
def is_person(word: str) -> bool:
    return bool(_PERSON.fullmatch(word) or terms_of(word) & OCCUPATIONS)


@functools.lru_cache(maxsize=2**16)
def parts_of_speech(word: str) -> frozenset[str]:
    """Return which of "noun", "verb", "adj" and "adv" a word can be. A name is mostly none."""
    forms = {word, terms.lemma(word), word.removesuffix("s"), word.rpartition("-")[2]}
    return frozenset(part for part, known in tables.dictionary().items() if forms & known)
