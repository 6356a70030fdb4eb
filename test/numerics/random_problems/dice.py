"""Random choices. Each takes the same count of random numbers whatever its arguments, so it never shifts the next."""

import random

TILE_EDGES = [16, 32, 48, 64, 80, 96, 128, 160, 176, 192, 256, 352, 384, 512, 768, 1024, 2048]


class Dice:
    def __init__(self, seed):
        self.random = random.Random(seed)

    def chance(self, share):
        return self.random.random() < share

    def between(self, least, most):
        return least + int(self.random.random() * (most - least + 1))

    def pick(self, *choices):
        return choices[self.between(0, len(choices) - 1)]

    def weighted(self, shares):
        return self.random.choices(list(shares), list(shares.values()))[0]

    def length(self, most):
        """Often empty, tiny, or next to the edge of a tile."""
        edge = self.pick(*[edge for edge in TILE_EDGES if edge <= max(most, 16)][-7:]) + self.between(-1, 1)
        lengths = [0, 1, self.between(2, 9), edge, self.between(1, most)]
        return min(self.random.choices(lengths, [1, 2, 4, 20, 20])[0], most)
