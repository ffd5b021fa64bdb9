"""Weights for covariate shift: w(x) ∝ p_new(x) / p_calibration(x), estimated without labels.

The ratio is the odds of a logistic regression that tells new rows from calibration rows. Its terms
are the standardised inputs and, if cross-validation prefers them, hinges of each input and of
random pairs of inputs. The fitted state is a dictionary of tensors.
"""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from cardcp.conformal.extent import BLOCK, blended
from cardcp.conformal.limits import check_size
from cardcp.errors import CardcpError

FEWEST_ROWS, MOST_ROWS = 20, 5000  # for the calibration rows and the new rows alike
KNOTS, MOST_HINGES, PAIRS = (-1.0, 0.0, 1.0), 300, 48
INVERSE_PENALTIES = (1e-4, 1e-2, 1e-1, 1.0)


def fit_ratio(known: Tensor, new: Tensor, seed: int) -> dict[str, Tensor]:
    """Learn from the inputs of calibration rows, shape (n, p), and of new rows, shape (m, p)."""
    from sklearn.linear_model import LogisticRegression  # slow to import, and needed only here
    from sklearn.model_selection import cross_val_score

    if min(len(known), len(new)) < FEWEST_ROWS:
        raise CardcpError(
            f"shift needs at least {FEWEST_ROWS} new rows and as many calibration rows, and there "
            f"are {len(new)} and {len(known)}. Add rows, or leave shift out."
        )
    random = torch.Generator().manual_seed(seed)
    parts = [x.cpu()[torch.randperm(len(x), generator=random)[:MOST_ROWS]] for x in (known, new)]
    x, is_new = torch.cat(parts).double(), np.repeat([0, 1], [len(part) for part in parts])
    check_size("An input of shift", x)
    spread, centre = torch.std_mean(x, 0)
    spread = spread.where(spread > 1e-12 * centre.abs(), 1.0)
    axes = torch.eye(x.shape[1]).double()
    first, second = axes[torch.randint(len(axes), (2, PAIRS), generator=random)]
    pairs = (first + second * (torch.arange(PAIRS)[:, None] % 2 * 2 - 1)) / 2**0.5
    alone = axes[: MOST_HINGES // len(KNOTS)]
    directions = torch.cat([alone.repeat_interleave(len(KNOTS), 0), pairs])
    knots = torch.cat([x.new_tensor(KNOTS).repeat(len(alone)), x.new_zeros(PAIRS)])
    # Average the most extreme values, so that no row's own value is stored.
    low, high = (blended(x.T.topk(BLOCK, largest=top).values) for top in (False, True))
    state = {"low": low, "high": high, "centre": centre, "spread": spread}
    terms = _terms(state | {"directions": directions, "knots": knots}, x).numpy()

    def model(inverse_penalty: float) -> LogisticRegression:
        return LogisticRegression(C=inverse_penalty, solver="newton-cg")

    def likelihood(choice: tuple[int, float]) -> float:
        some = terms[:, : len(axes) + choice[0]]
        scores = cross_val_score(model(choice[1]), some, is_new, cv=3, scoring="neg_log_loss")
        return float(scores.mean())

    hinges, best = max(product((0, len(knots)), INVERSE_PENALTIES), key=likelihood)
    fitted = model(best).fit(terms[:, : len(axes) + hinges], is_new)
    state |= {"directions": directions[:hinges], "knots": knots[:hinges]}
    return state | {"slopes": torch.tensor(fitted.coef_[0])}


def ratio(state: dict[str, Tensor], x: Tensor) -> Tensor:
    """Return w(x) up to a constant, shape (n,). It is flat beyond the outermost fitted rows."""
    state = {key: value.to(x.device) for key, value in state.items()}
    return (_terms(state, x.double()) @ state["slopes"]).clamp(-200, 200).exp()


def _terms(state: dict[str, Tensor], x: Tensor) -> Tensor:
    z = (x.clamp(state["low"], state["high"]) - state["centre"]) / state["spread"]
    return torch.cat([z, (z @ state["directions"].T - state["knots"]).relu()], 1)
