# The model chooses: mlp_paper for card_paper, else mlp.
