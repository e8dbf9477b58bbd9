"""A writer that breaks a promise on purpose, to show that the harness notices."""

import multiprocessing

from tests.faults.client import Client


class AcknowledgesEarly(Client):
    """Holds the last three renames back, as a write buffer would."""

    waiting = ()

    def call_for(self, step):
        call = super().call_for(step)
        if step.verb != "name" or multiprocessing.current_process().name != "writer":
            return call

        def buffered():
            self.waiting = (*self.waiting, call)
            if len(self.waiting) > 3:
                oldest, *self.waiting = self.waiting
                oldest()

        return buffered
