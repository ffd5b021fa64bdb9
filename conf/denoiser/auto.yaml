# The model chooses: paper for card_paper, else mixture.
