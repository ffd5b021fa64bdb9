"""The LightningModules of the two training stages, and the loop that fits them."""
