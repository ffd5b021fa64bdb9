# For forecasts: the distance from the draws' median, in units of their own central range.
_target_: cardcp.conformal.bands.BandScore
