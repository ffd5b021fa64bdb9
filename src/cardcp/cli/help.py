"""`--help`: what a command does, some examples, and the choices of each group."""

import textwrap

from cardcp.cli.config import GROUPS
from cardcp.runs.registry import CONF

COMMANDS = {
    "train": """\
Train f_φ and the diffusion model, calibrate them, and evaluate them.

  cardcp-train data=table data.path=houses.csv data.target=price run=runs/houses
  cardcp-train data=folder data.path=photos run=runs/photos
  cardcp-train data=series data.path=sales.csv data.horizon=7 data.id=shop
  cardcp-train -m data=yacht,energy model=card,prior 'data.split=range(5)'""",
    "calibrate": """\
Add a calibration to a trained run, with no retraining.

  cardcp-calibrate run=runs/digits score=lac alpha=0.01
  cardcp-calibrate run=runs/houses input=this_year.csv name=this_year
  cardcp-calibrate run=runs/houses method.by=region
  cardcp-calibrate run=runs/houses method=online input=last_week.csv
  cardcp-calibrate -m data=concrete method=cp,ncp score=quantile,density
  cardcp-calibrate data=logits data.path=scores.npz method=ncp run=runs/theirs""",
    "evaluate": """\
Evaluate a trained run again, on new labelled rows or with another sampler.

  cardcp-evaluate run=runs/houses input=next_year.csv check=true
  cardcp-evaluate data=concrete sampler=ancestral n_samples=200""",
}
KEYS = """\
  alpha=0.1             the share of misses allowed
  data.calibration=0.2  the share held out to calibrate on; 0 skips calibration
  run=FOLDER            the run, which supplies every key that you leave out
  seed=0  data.split=0  overwrite=false  n_samples=  model.prior.epochs=
Flags: -m sweeps over a,b; --cfg job lists every key; -cd DIR adds your configs."""


PREDICT = """\
Predict for each row of a table, each image in a folder, or an .npz of logits,
or forecast each series of a long table.

  cardcp-predict run=runs/houses input=new.csv output=predictions.csv
  cardcp-predict run=runs/houses input=new.xlsx keep=id 'quantiles=[0.1,0.5]'
  cardcp-predict run=runs/photos input=unsorted output=labels.parquet

Keys:
  run=FOLDER              a trained run
  input=PATH              columns are matched by name
  output=predictions.csv  or .tsv, or .parquet
  overwrite=true          replace a file that is no unchanged output of this command
  calibration=NAME        or latest; by default the first on the newest rows
  keep=[a,b]              input columns to pass through
  quantiles=[0.1,0.9]     the model's own, which are not calibrated
  above=[0,100]           for each threshold t, the calibrated P(Y > t)
  data.decimal=comma      and the other keys on how a table is saved
  trainer=auto            or cpu, gpu, ddp, ddp_cpu"""


EXPORT = """\
Write a calibrated run as one ONNX file, which needs only ONNX Runtime.

  cardcp-export run=runs/houses output=houses.onnx

Keys:
  run=FOLDER         a trained and calibrated run
  output=model.onnx  it is written only once it has given Python's answers
  overwrite=true     replace a file that is no earlier export
  calibration=NAME   or latest; by default the first on the newest rows
  backbone._target_= as in training, for this or any other part of your own"""


def help_text(command: str) -> str:
    if command in ("predict", "export"):
        return PREDICT if command == "predict" else EXPORT
    groups = [
        textwrap.fill(
            " ".join(sorted(path.stem for path in (CONF / group).glob("*.yaml"))),
            width=80,
            initial_indent=f"  {group + '=':<12}",
            subsequent_indent=" " * 14,
        )
        for group in (*GROUPS, "experiment")
    ]
    return "\n".join([COMMANDS[command], "", *groups, "", KEYS])
