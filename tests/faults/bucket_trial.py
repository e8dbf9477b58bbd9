"""Flip one bit of a backup, and check what a pull restores and what a push mends."""

import random
from contextlib import closing

import boto3

import manifold
from tests.backup.support import Objects
from tests.faults.checks import Inspection, Violation, match_stage, require
from tests.faults.client import conversations_of
from tests.faults.oracle import BUCKET, Contents, key_of
from tests.faults.plans import BUCKET_FLIP


def run(plan, client, trial):
    """Take the plan's steps, which end in a push, and then flip a bit of any object."""
    with closing(client):
        for step in plan.steps:
            client.take(step)
        draw, objects = random.Random(plan.seed), Objects(boto3.client("s3"), client.url)
        key, size = draw.choice(sorted(objects.sizes().items()))
        objects.flip(key, draw.randrange(size), draw.randrange(8))
        trial.interrupted = BUCKET_FLIP
        inspection = Inspection(client, plan, len(plan.steps))
        trial.outcome = _restore(client, inspection.world[BUCKET], conversations_of(plan.steps))
        inspection.check_recovery(None)  # An add and a push, after which a pull is whole.


def _restore(client, pushed, conversations):
    """Pull into a new store, in part if need be, and return what became of the flip."""
    copy = client.store("restored")

    def require_holds(contents):
        match_stage(client.read("restored", conversations), [contents], "the restored store")

    try:
        copy.pull(client.url)
    except manifold.Damaged:
        require_holds(Contents())
    else:
        require_holds(pushed)
        return "harmless"
    require(not client.store("store").verify(backup=True).is_sound, "verify misses the damage")
    lost = [client.store("store").get(each) for each in copy.pull(client.url, partial=True).lost]
    require(len(lost) <= 1, f"one flipped bit loses {len(lost)} States")
    require_holds(pushed.without({key_of(state.session, state.hash) for state in lost}))
    if not lost:
        return "all restored"
    try:
        copy.push(client.url)
    except manifold.Conflict:
        return "one State lost"
    raise Violation("a partial store pushed over its source")
