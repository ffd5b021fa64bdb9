"""The methods and scores by name, for callers that have no config folder."""

from cardcp.conformal.class_scores import APS, LAC, RAPS, SAPS
from cardcp.conformal.methods import Classwise, Method, Naive, SplitCP
from cardcp.conformal.ncp import NCP
from cardcp.conformal.number_scores import Density, Quantile, Residual
from cardcp.conformal.scores import Score

METHODS: dict[str, type[Method]] = {
    "cp": SplitCP,
    "ncp": NCP,
    "classwise": Classwise,
    "naive": Naive,
}
SCORES: dict[str, type[Score]] = {
    "aps": APS,
    "raps": RAPS,
    "lac": LAC,
    "saps": SAPS,
    "residual": Residual,
    "quantile": Quantile,
    "density": Density,
}
