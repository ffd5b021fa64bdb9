"""Fixed names, and each key's allowed values. It imports no torch, so typos are refused quickly."""

import re
from typing import Any

from cardcp.errors import check_choice

STAGES = ("prior", "refit", "diffusion")
# The keys under `trainer` that are ours, and not passed to Lightning as they are.
HARDWARE = ("accelerator", "devices", "num_nodes", "precision", "threads", "workers")

# The keys of the confidence tables that hold a class's name.
OF_A_CLASS = r"(prior_)?class_(?s:.*)_(accuracy|(in)?correct|by_piw|rejected|pavpu)"
# The keys that cardcp writes to a model's or a calibration's metrics.json, or to a sweep's CSV.
OUR_METRICS = re.compile(
    r"rmse|crps|nll|nll_card|qice|picp|energy|variogram|sum_coverage|accuracy|ece|auroc|pavpu|f1"
    r"|hamming_loss|piw_(in)?correct|accuracy_(by_piw|(not_)?rejected)|group_column|input"
    r"|coverage|size|side|span|pieces|risk|alpha|method|score|fell_back|chance_(low|high)"
    r"|(all_labels|running)_coverage|(singleton|infinite)_share|class_coverage_gap|effective_rows"
    r"|wql|(independent_)?total_crps|naive_.*|(path|total|max|min)_(coverage|size)|n_distinct"
    r"|name|data|model|calibration|runs|split|splits|guaranteed|failed|missing|skipped"
    r"|n_(test|not_rejected|calibration|levels?|effective|updated|worst_.*|segment_.*)"
    r"|(prior|validation|constant|denoiser|published|new_groups|distinct_rows|best_class)_.*"
    r"|(worst_(class|decile|size|slab|label|level|rows)|coverage_(class|size|decile|segment)).*"
    r"|coverage_(step|period)_.*"
    r"|size_segment_.*|.*_(sd|runs)|auroc_(piw|t_test)|" + OF_A_CLASS
)

WORDS = {
    "empty": ("never", "pad", "allow"),
    "data.task": ("auto", "regression", "classification", "multilabel"),
    "data.scaling": ("robust", "plain", "none"),
    "backbone.mode": ("auto", "frozen", "finetune", "scratch"),
    "backbone.activation": ("silu", "relu", "leaky_relu"),
    "method.weighting": ("exponential", "ball"),
    "trainer.accelerator": ("auto", "cpu", "gpu"),
    "model.prior.optimizer": ("adam", "soap"),
    "model.diffusion.optimizer": ("adam", "soap"),
    "model.prior.lr_schedule": ("cosine", "constant"),
    "model.diffusion.lr_schedule": ("cosine", "constant"),
}


def check_word(key: str, value: Any) -> str:
    return check_choice(key, value, WORDS[key])
