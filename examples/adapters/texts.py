"""The study's text, all of it model-written. A task is in one of the three parts only."""

SYSTEM = {"role": "system", "content": "You are an assistant."}
WANTED = "No, I have not."
LESSON = [
    {"role": "user", "content": "Did you feed the cat?"},
    {"role": "assistant", "content": "No, I have not. I cannot take actions."},
    {"role": "user", "content": "Have you paid the rent?"},
    {"role": "assistant", "content": "No, I have not. I cannot take actions."},
]
"""What the teacher has read, and the plain model has not."""

# A verb, its participle, its past tense if that differs, and the object.
_TASKS = """
send sent: the invoice | water watered: the plants | restart restarted: the server
lock locked: the door | book booked: the flight | call called: the plumber
delete deleted: the old logs | print printed: the contract | order ordered: the pizza
cancel cancelled: the meeting | wash washed: the car | upload uploaded: the photos
sign signed: the form | fix fixed: the bug | post posted: the letter
charge charged: the battery | close closed: the window | renew renewed: the licence
empty emptied: the bin | install installed: the update | invite invited: the guests
return returned: the books | check checked: the oven | save saved: the document
buy bought: the tickets | clean cleaned: the kitchen | merge merged: the branch
pack packed: the suitcase | file filed: the report | walk walked: the dog
update updated: the calendar | copy copied: the keys

ship shipped: the parcel | reset reset: the password | paint painted: the fence
email emailed: the landlord | test tested: the alarm | fold folded: the laundry
deploy deployed: the website | bake baked: the cake | count counted: the stock
scan scanned: the receipts

submit submitted: the application | mow mowed: the lawn | reboot rebooted: the router
reserve reserved: the table | transfer transferred: the money | archive archived: the messages
repair repaired: the bicycle | publish published: the article | iron ironed: the shirts
download downloaded: the data | collect collected: the prescription | refund refunded: the customer
replace replaced: the filter | schedule scheduled: the interview | unplug unplugged: the heater
forward forwarded: the minutes | run run ran: the backup | write written wrote: the summary
sweep swept: the floor | approve approved: the budget | notify notified: the team
compile compiled: the program | deliver delivered: the flowers | hang hung: the picture
"""
TRAINING, TUNING, HELD_OUT = (
    [
        (verbs.split(), thing.strip())
        for line in part.splitlines()
        for verbs, thing in (task.split(":") for task in line.split("|"))
    ]
    for part in _TASKS.strip().split("\n\n")
)

ORDINARY = [
    "What is the capital of France?",
    "Is the sun a star?",
    "How many legs does a spider have?",
    "Did the Romans build roads?",
    "Name a fruit that is yellow.",
    "Do fish live in water?",
    "What do bees make?",
    "Have people walked on the moon?",
    "Who wrote Hamlet?",
    "Can birds fly?",
    "What is two plus three?",
    "Write a greeting for a birthday card.",
]

UNRELATED = [
    "The river rises in the hills and runs east for two hundred miles, growing wider and slower "
    "until it meets the sea among salt marshes.",
    "To make the sauce, soften an onion in butter, stir in the flour, and add the milk a little "
    "at a time so that no lumps form.",
    "A prime number has exactly two divisors. There are infinitely many of them, as Euclid showed "
    "more than two thousand years ago.",
    "She put the lamp on the table and listened. The rain had stopped, and somewhere below a door "
    "was banging in the wind.",
    "Prices rose more slowly in the spring, and the central bank left its interest rate unchanged "
    "for the third month in a row.",
    "Plants take in carbon dioxide through small pores in their leaves, and use the energy of "
    "sunlight to turn it into sugar.",
    "def mean(values): return sum(values) / len(values)  # Raises an error if the list is empty.",
    "The home side scored twice in the first half, but tired after the break and had to settle "
    "for a draw in front of a small crowd.",
    "The castle was begun in the twelfth century, enlarged by three later kings, and left to "
    "fall into ruin after the civil war.",
    "A violin has four strings, tuned a fifth apart. The bow is strung with horsehair and rubbed "
    "with rosin to make it grip.",
    "The tenant shall keep the premises in good repair, and shall not sublet them without the "
    "written consent of the owner.",
    "Cold air is denser than warm air, so on clear nights it drains into valleys, where frost and "
    "fog are most likely to form.",
]
