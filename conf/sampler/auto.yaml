# The model chooses: closed_form for card, ancestral for card_paper, else ode.
