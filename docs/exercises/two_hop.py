"""The task of exercise 17. Copy this file to start a task of your own.

python train.py --import docs/exercises/two_hop.py --task twohop
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from tasks import SHORT_PLATEAUS, Batch, Task, flag


@dataclass
class TwoHop(Task):
    """Read a table from a's to b's and a table from b's to c's. Then answer each a with its c."""

    rows: int = flag(4, "rows in each table", 2, 100)
    queries: int = flag(4, "a's that are asked after the tables", 1, 100)

    @property
    def shape(self) -> tuple[int, int, int]:
        return 3 * self.rows, 3 * self.rows, 4 * self.rows + self.queries

    def sample(self, rng: Generator, batch_size: int, split: str = "train") -> Batch:
        # Every table has all its symbols, so one sequence's table makes sense in any other.
        a = self.shuffled(rng, batch_size)  # (B, rows): row i links a[i] to b[i] to c[i]
        b = self.shuffled(rng, batch_size) + self.rows
        c = self.shuffled(rng, batch_size) + 2 * self.rows
        sequences = np.arange(batch_size)[:, None]

        first_table = np.stack([a, b], -1)  # (B, rows, 2)
        new_order = self.shuffled(rng, batch_size)  # so that a row's place gives nothing away
        second_table = np.stack([b, c], -1)[sequences, new_order]
        tables = np.hstack([first_table, second_table]).reshape(batch_size, -1)  # a b ... b c ...

        asked = rng.integers(self.rows, size=(batch_size, self.queries))  # (B, A): row numbers
        return Batch(
            x=torch.tensor(np.hstack([tables, a[sequences, asked]])),
            y=torch.tensor(c[sequences, asked]),
            at=4 * self.rows + torch.arange(self.queries),  # each c is predicted at its a
            weights=torch.ones(self.queries) / self.queries,
            latents={"b": b[sequences, asked]},
        )

    def shuffled(self, rng: Generator, batch_size: int) -> np.ndarray:
        """(B, rows): the numbers from 0 to rows - 1, in a new order for each sequence."""
        return rng.random((batch_size, self.rows)).argsort(-1)

    def preset(self, name: str) -> dict[str, Any]:
        # This recipe has `smear`, which hands each token to the next position before any layer.
        recipe = SHORT_PLATEAUS | dict(layers=4, eval_every=100, eval_size=500)
        return recipe | dict(steps=3000, train_goal="accuracy=0.99", stop_at_goal=True)
