"""`--help`: what a command does, some examples, and the choices of each group."""

import textwrap

from cardcp.cli.config import GROUPS
from cardcp.runs.catalogue import CONF

COMMANDS = {
    "train": """\
Train f_φ and the diffusion model, calibrate them, and evaluate them.

  cardcp-train data=concrete
  cardcp-train data=digits score=aps alpha=0.05 run=runs/digits
  cardcp-train -m data=yacht,energy model=card,prior 'data.split=range(5)'""",
    "calibrate": """\
Add a calibration to a trained run, with no retraining.

  cardcp-calibrate run=runs/digits score=lac alpha=0.01
  cardcp-calibrate -m data=concrete method=cp,ncp score=quantile,density
  cardcp-calibrate data=logits data.path=scores.npz method=ncp run=runs/theirs""",
    "evaluate": """\
Evaluate a trained run again, with its own sampler or another.

  cardcp-evaluate run=runs/digits
  cardcp-evaluate data=concrete sampler=ancestral n_samples=200""",
}
KEYS = """\
Keys:
  alpha=0.1             the share of misses allowed
  data.split=0          which split into training and test rows
  data.calibration=0.2  the share held out to calibrate on; 0 skips calibration
  run=FOLDER            the run, which supplies every key that you leave out
  seed=0  overwrite=false  n_samples=  sampler.steps=  model.prior.epochs=

-m sweeps over values parted by commas, --cfg job lists every key, and
-cd FOLDER adds configs of your own."""


def help_text(command: str) -> str:
    groups = [
        textwrap.fill(
            " ".join(sorted(path.stem for path in (CONF / group).glob("*.yaml"))),
            width=80,
            initial_indent=f"  {group + '=':<12}",
            subsequent_indent=" " * 14,
        )
        for group in (*GROUPS, "experiment")
    ]
    return "\n".join([COMMANDS[command], "", "Choices:", *groups, "", KEYS])
