# The model chooses: closed_form for card, short_ode for series, ancestral for card_paper, else ode.
