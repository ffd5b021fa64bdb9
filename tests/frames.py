"""A data frame as a `DataModule`, and the rows that its loaders give."""

from dataclasses import dataclass

import pandas as pd
import torch

import cardcp


@dataclass(kw_only=True, eq=False)
class InMemory(cardcp.DataModule):
    table: pd.DataFrame

    def read(self):
        return self.table


def prepared(table, target="y", **keys):
    data = InMemory(table=table, target=target, **keys)
    data.setup()
    return data


def rows_of(*loaders):
    """Return x and y of all the batches. A loader that shuffles does so the same way each time."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        batches = [batch[:2] for loader in loaders for batch in loader]
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def training_rows(data):
    """Return x and y of the training rows, as a network reads them."""
    return rows_of(data.train_dataloader(), data.val_dataloader())
