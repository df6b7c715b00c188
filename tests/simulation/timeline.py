"""A fake clock with a queue of things to happen, and connections whose messages take time."""

import heapq
import itertools
import random


class Timeline:
    def __init__(self, seed):
        self.now = 0.0
        self.chance = random.Random(seed)
        self.max_lag = 0.01  # of a message
        self._queue = []
        self._order = itertools.count()

    def at(self, time, action, *arguments):
        heapq.heappush(self._queue, (time, next(self._order), action, arguments))

    def after(self, delay, action, *arguments):
        self.at(self.now + delay, action, *arguments)

    def every(self, interval, action):
        """Repeats it until it returns False."""

        def repeat():
            if action() is not False:
                self.after(interval, repeat)

        self.after(interval, repeat)

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self._queue)
            action(*arguments)
            if until():
                return True
        self.now = end
        return False


class Pipe:
    """Delivers in order, but late."""

    def __init__(self, timeline):
        self._timeline = timeline
        self._last = 0.0

    def send(self, receiver, *arguments):
        timeline = self._timeline
        self._last = max(self._last, timeline.now + timeline.chance.random() * timeline.max_lag)
        timeline.at(self._last, receiver, *arguments)
