# The model chooses: ancestral for card_paper, else ode.
