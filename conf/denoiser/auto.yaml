# The model chooses: paper for card_paper, paths for series, else mixture. For several targets it
# trains mlp too, and keeps whichever is better on held-out training rows.
