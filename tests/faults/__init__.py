"""Kill writers, fill their disk, fork them and flip bits, then compare the store with an oracle.

`make faults` runs it, and docs/evaluation.md has the result.

plans.py     a seed becomes steps, and the moment of the fault
oracle.py    what those steps must leave behind; it shares no code with Manifold
client.py    a step as a call to a store, and a store as plain data
writer.py    the process that is killed, runs out of room or forks
disks.py     two ways to run out of room
checks.py    what must hold afterwards
trials.py    runs a trial: starts a writer, injects the fault, checks the store

bucket_trial.py and gateway_trial.py hold those two kinds, and tests/health/flips.py the catalog's.
"""
