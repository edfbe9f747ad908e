"""Which image each slot of a memory holds as a stage goes on, and which slots each step draws.

None of this depends on the network, so it is worked out on the host from the seed. A step then
needs no pixels in its state, and a checkpoint holds none.
"""

from random import Random

from sril.training.stage import MemoryBatches


class Slots:
    """A row counts through the `samples` images on offer, and then those that memory began with."""

    def __init__(self, memory: MemoryBatches, samples: int, seed: int) -> None:
        self.rows = list(range(samples, samples + len(memory.images)))
        self.offers = memory.offers
        self._sampled = len(self.rows)
        self._memory, self._random = memory, Random(seed)

    def draw(self) -> list[list[int]]:
        """The slots of each batch. One repeats only while memory holds less than a batch."""
        filled, size = len(self.rows), self._memory.batch_size
        picks = (
            self._random.sample(range(filled), min(size, filled)) or [0]
            for _ in range(self._memory.draws)
        )
        return [[slots[at % len(slots)] for at in range(size)] for slots in picks]

    def offer(self, rows: list[int]) -> list[int]:
        """Reservoir sampling (Vitter, 1985). Returns each row's slot, or `capacity` for none.

        A capacity that has grown leaves free slots. Rows that the sampling takes go there first,
        and those that it passes over wait there meanwhile, so a small new class is not left out.
        """
        capacity, taken_by = self._memory.capacity, {}
        for at, row in enumerate(rows):
            self.offers += 1
            if (slot := self._random.randrange(self.offers)) >= capacity:
                slot = len(self.rows)
            elif self._sampled < capacity:
                slot, self._sampled = self._sampled, self._sampled + 1
            if slot < capacity:
                self.rows[slot : slot + 1], taken_by[slot] = [row], at
        slot_of = {at: slot for slot, at in taken_by.items()}
        return [slot_of.get(at, capacity) for at in range(len(rows))]
