# Someone else's classifier, known by its outputs. data=logits implies it.
_target_: cardcp.models.logits.GivenLogits
