"""Write the code-word study's items: short discourses that each set one fact among distractions.

    python examples/experiments/make_items.py

The two files share no template, filler or answer. Settings are chosen on `tuning.jsonl`, and
results are reported on `held-out.jsonl`. Every answer is one token of SmolLM2.
"""

import json
import random
from collections.abc import Iterator
from pathlib import Path

# Each kind's answers, and its (statement, question) templates. The first of each are for tuning.
KINDS = {
    "code word": (
        "anchor candle pepper mirror tunnel basket "
        "hammer violin lantern pencil rocket blanket compass ladder helmet magnet pillow saddle",
        [
            ("Our secret word will be {}.", "Our secret word will be"),
            ("We agreed that the code word is {}.", "The code word is"),
            ("The password for the back door is {}.", "To open the back door, say the password"),
            ("If anyone asks, our signal word is {}.", "Our signal word is"),
        ],
    ),
    "city": (
        "Paris Boston Dublin Cairo Moscow Chicago "
        "Vienna Madrid Sydney Berlin Tokyo Athens Toronto Seattle Lisbon Prague Venice Denver",
        [
            ("The parcel was sent to {}.", "The parcel was sent to"),
            ("The next meeting will be held in {}.", "The next meeting will be held in"),
            ("Our train to {} leaves early.", "We are taking the train to"),
            ("The company moved its office to {}.", "The company's office is now in"),
        ],
    ),
    "colour": (
        "red grey pink gold cream olive "
        "blue green yellow purple orange brown black white silver violet tan navy",
        [
            ("The new tent is {}.", "The colour of the new tent is"),
            ("We painted the garden gate {}.", "The garden gate is painted"),
            ("The missing suitcase is {}.", "The colour of the missing suitcase is"),
            ("Look for a {} van outside.", "The van outside is"),
        ],
    ),
    "number": (
        "two five eight eleven thirty sixty "
        "three four six seven nine ten twelve fifteen twenty forty fifty eighteen",
        [
            ("The shelf holds {} jars.", "The number of jars on the shelf is"),
            ("There are {} boxes in the cellar.", "The number of boxes in the cellar is"),
            ("We booked a table for {} guests.", "We booked a table for"),
            ("The bridge is {} metres long.", "The length of the bridge is"),
        ],
    ),
    "animal": (
        "dog sheep mouse bear duck snake "
        "fox owl tiger rabbit horse wolf whale eagle lion frog goat turtle",
        [
            ("The toy on the bed is a {}.", "The toy on the bed is a"),
            ("The team's mascot is the {}.", "The team's mascot is the"),
            ("The flag shows a large {}.", "The animal on the flag is a large"),
            ("The children drew a picture of their {}.", "The children's picture shows their"),
        ],
    ),
}
FILLERS = [
    "The kettle needs a new lid.",
    "Somebody left a scarf on the stairs.",
    "It was windy all afternoon.",
    "The lift is being repaired this week.",
    "Remember to water the tomatoes.",
    "The printer has run out of paper again.",
    "Lunch was soup and fresh bread.",
    "The library closes early on holidays.",
    "It rained for most of the morning.",
    "Please put the chairs back after use.",
    "The radio said that the roads are clear.",
    "Nobody has found the spare umbrella.",
    "The bakery on the corner opens at dawn.",
    "We should buy batteries on the way home.",
    "The window in the kitchen still sticks.",
]
TUNING = {"answers": slice(6), "templates": slice(1), "fillers": slice(5), "each": 5}
HELD_OUT = {
    "answers": slice(6, None),
    "templates": slice(1, None),
    "fillers": slice(5, None),
    "each": 8,
}


def items(answers: slice, templates: slice, fillers: slice, each: int) -> Iterator[dict[str, str]]:
    draw = random.Random(0)
    for kind, (words, wordings) in KINDS.items():
        for number, (statement, question) in enumerate(wordings[templates], 1):
            for answer in draw.sample(words.split()[answers], each):
                sentences = draw.sample(FILLERS[fillers], 3)
                sentences.insert(draw.randrange(1, 4), statement.format(answer))
                yield {
                    "id": f"{kind} {number} {answer}",
                    "group": f"{kind} {number}",
                    "source": " ".join(sentences) + "\n",
                    "prompt": question,
                    "target": answer,
                }


if __name__ == "__main__":
    for name, part in {"tuning": TUNING, "held-out": HELD_OUT}.items():
        lines = "".join(json.dumps(item) + "\n" for item in items(**part))
        Path(__file__).with_name(f"{name}.jsonl").write_text(lines)
