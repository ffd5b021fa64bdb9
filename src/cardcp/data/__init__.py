"""Datamodules: where rows come from, and how they are split, scaled and batched."""
