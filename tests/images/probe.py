"""A backbone of a user's own, by which tests see what any network is given."""

import json
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

FROM_SCRATCH = "model=prior", "backbone._target_=probe.Probe", "model.prior.epochs=1"


class Probe(nn.Module):
    def __init__(self, channels, size, outputs):
        super().__init__()
        self.head = nn.Linear(channels * size**2, outputs, bias=False)

    def forward(self, x):
        return self.head(x.flatten(1))


def frozen(weight, folder="."):
    """Return the keys of a `Probe` whose head has this weight, so that nothing is trained."""
    torch.save({"head.weight": weight}, path := Path(folder, "head.pt").absolute())
    return *FROM_SCRATCH[:2], f"backbone.weights={path}", "backbone.mirror=false"


def by_colour(channels, size=8):
    """Return the weight of a head whose logits are the sums of these channels."""
    return torch.eye(3)[[*channels]].repeat_interleave(size**2, 1)


@contextmanager
def watching(training=False):
    """Yield a list of the batches that a `Probe`, or a convolution of colours, is given."""
    batches = []

    def note(module, inputs):
        is_first = isinstance(module, Probe) or getattr(module, "in_channels", None) == 3
        if is_first and module.training == training:
            batches.append(inputs[0].detach().clone())

    with register_module_forward_pre_hook(note):
        yield batches


def seen(model, files):
    """Return the files as the model's network gets them: (n, size, size, 3), from 0 to 1."""
    with watching() as batches:
        model.predict_proba(files)
    return (batches[-1].permute(0, 2, 3, 1).double().numpy() + 1) / 2


def metrics(run="run"):
    """Return those of a run's model and of its one calibration."""
    paths = Path(run, "metrics.json"), *Path(run).glob("calibration/*/metrics.json")
    return {key: value for path in paths for key, value in json.loads(path.read_text()).items()}
