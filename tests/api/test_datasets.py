"""Datasets, streams and datamodules are read lazily and as they are, whatever their x."""

import itertools

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

import cardcp
from cardcp import Batch, CARDClassifier, CardcpError, CARDRegressor

SHORT = {"prior_epochs": 15, "diffusion_epochs": 2}
QUICK = {"model.prior.lr": 0.1, "model.prior.tiles": False}


def rows(n, seed=0):
    """Sequences whose y is the sum of their first channel, with noise of 0.1."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 4, 2, generator=generator)
    return x, x[..., 0].sum(1) + 0.1 * torch.randn(n, generator=generator)


class Summing(nn.Module):
    """Notes every x that it trains on."""

    seen: list = []  # noqa: RUF012  (shared with its copies)

    def __init__(self, outputs=1):
        super().__init__()
        self.head = nn.Linear(2, outputs)

    def forward(self, x):
        if isinstance(x, dict):
            x = x["values"] * x["mask"][..., None]
        elif isinstance(x, nn.utils.rnn.PackedSequence):
            x = nn.utils.rnn.pad_packed_sequence(x, batch_first=True)[0]
        elif isinstance(x, list):
            x = pad_sequence(x, batch_first=True)
        if self.training:
            Summing.seen.append(x)
        return self.head(x.sum(1))


@pytest.fixture(autouse=True)
def seen():
    Summing.seen.clear()
    return Summing.seen


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items())


def regressor(backbone=Summing, **arguments):
    return CARDRegressor(backbone=backbone, settings=QUICK, **SHORT | arguments)


def check(model, calibration, test, y):
    """It has learned the sum, and its intervals are about as short as the noise allows."""
    ends = model.calibrate(calibration).predict_interval(test)
    assert np.mean((ends[:, 0] <= y.numpy()) & (y.numpy() <= ends[:, 1])) > 0.8
    assert np.diff(ends).mean() < 0.8


@pytest.mark.parametrize("backbone", ["auto", Summing])
@pytest.mark.parametrize("kind", ["map", "stream", "loader"])
def test_sequences_train_calibrate_save_and_load(kind, backbone, tmp_path, seen):
    def data(n, seed):
        items = TensorDataset(*rows(n, seed))
        if kind == "stream":
            return Stream(lambda: (items[i] for i in range(n)))
        return DataLoader(items, 50) if kind == "loader" else items

    model, (x, y) = regressor(backbone).fit(data(800, 0)), rows(200, 2)
    check(model, data(200, 1), data(200, 2), y)
    assert all(each.shape[1:] == (4, 2) for each in seen) and bool(seen) == (backbone != "auto")
    model.save(tmp_path / "saved")
    loaded = cardcp.load(tmp_path / "saved", backbone_class=Summing)
    np.testing.assert_allclose(
        loaded.predict_interval(x), model.predict_interval(data(200, 2)), 1e-4
    )
    with pytest.raises(CardcpError, match="trained on all of these"):
        model.calibrate(data(800, 0))


def ragged(n, seed):
    x, _ = rows(n, seed)
    sequences = [each[: 1 + i % 4] for i, each in enumerate(x)]
    return [(each, each[:, 0].sum()) for each in sequences]


def padded(sequences):
    mask = pad_sequence([torch.ones(len(each)) for each in sequences], batch_first=True)
    return {"values": pad_sequence(sequences, batch_first=True), "mask": mask}


@pytest.mark.parametrize("join", [padded, list, lambda s: pack_sequence(s, enforce_sorted=False)])
@pytest.mark.parametrize("streamed", [False, True])
def test_ragged_x_goes_through_the_users_collate_fn(join, streamed):
    def loader(n, seed):
        def collate(items):
            return join([x for x, _ in items]), torch.stack([y for _, y in items])

        items = ragged(n, seed)
        return DataLoader(Stream(lambda: items) if streamed else items, 64, collate_fn=collate)

    y = torch.stack([y for _, y in ragged(400, 2)])
    check(regressor().fit(loader(600, 0)), loader(400, 1), loader(400, 2), y)


def test_a_rows_set_does_not_depend_on_the_padding_of_its_batch():
    def loader(items, size):
        def collate(some):
            return padded([x for x, _ in some]), torch.tensor([int(y > 0) for _, y in some])

        return DataLoader(items, size, collate_fn=collate)

    model = CARDClassifier(backbone=Summing, prior_epochs=2, diffusion_epochs=1)
    model.fit(loader(ragged(200, 0), 50)).calibrate(
        loader(ragged(100, 1), 50), score="aps", empty="allow"
    )
    alone, together = (model.predict_set(loader(ragged(60, 2), size)) for size in (1, 60))
    assert np.array_equal(alone, together) and len(np.unique(alone.sum(1))) > 1


class Augmented(Dataset):
    """The second channel holds the row's number, and noise that is new on every reading."""

    def __init__(self, n, wrap=lambda x, y, row: (x, y)):
        (self.x, self.y), self.wrap = rows(n), wrap

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        x = self.x[row].clone()
        x[0, 1], x[1, 1] = row / 1000, torch.rand(())
        return self.wrap(x, self.y[row], row)


def in_order(items):
    return Stream(lambda: (items[i] for i in range(len(items))))


def shuffled(items):
    return Stream(lambda: (items[i] for i in torch.randperm(len(items)).tolist()))


@pytest.mark.parametrize(
    "data",
    [
        Augmented(200),
        DataLoader(Augmented(200), 32, shuffle=True),
        in_order(Augmented(200)),
        shuffled(Augmented(200)),
        shuffled(Augmented(200, lambda x, y, row: Batch(x, y, id=f"row {row}"))),
    ],
    ids=["map", "loader", "stream", "shuffled stream", "stream with ids"],
)
def test_augmentation_is_fresh_and_held_out_rows_are_never_trained_on(data, seen):
    regressor(prior_epochs=6, model="prior", diffusion_epochs=None).fit(data)
    numbers, noise = torch.cat(seen)[:, :2, 1].T
    assert len(numbers.unique()) == 140  # f_φ holds out 30%
    assert len(noise.unique()) == len(noise) > 3 * 140


def in_turn(items):
    """Classes 0, 1, 0, 1, …, with the rows of each in a new order every time."""
    orders = [2 * torch.randperm(len(items) // 2) + label for label in (0, 1)]
    return ((items.x[i], i % 2) for i in torch.stack(orders, 1).flatten().tolist())


def numbered(n):
    items = Augmented(n)
    items.x[:, 0, 1] = torch.arange(n) / 1000
    return items


def as_class(x, y, row):
    return x, row % 2


@pytest.mark.parametrize(
    ("data", "cls", "arguments"),
    [
        (DataLoader(shuffled(Augmented(210)), 32, drop_last=True), CARDRegressor, {}),
        (DataLoader(shuffled(Augmented(210)), 4), CARDRegressor, {"trainer": {"max_steps": 50}}),
        (Stream(lambda: in_turn(numbered(210))), CARDClassifier, {}),
        (in_order(Augmented(210, as_class)), CARDClassifier, {}),
        (Stream(lambda: 2 * [*zip(numbered(210).x, rows(210)[1], strict=True)]), CARDRegressor, {}),
    ],
    ids=["drop_last", "longer than max_steps", "classes in turn", "classes", "every row twice"],
)
def test_a_streams_held_out_rows_stay_held_out(data, cls, arguments, seen):
    held = {"model.prior.validation": 0.5}
    cls(model="prior", backbone=Summing, prior_epochs=25, settings=held, **arguments).fit(data)
    assert 80 < len(torch.cat(seen)[:, 0, 1].unique()) < 125


def test_a_stream_whose_rows_cannot_be_told_apart_says_so():
    with pytest.warns(cardcp.CardcpWarning, match="Give each row an id"):
        CARDClassifier(model="prior", backbone=Summing, prior_epochs=1).fit(
            shuffled(Augmented(200, as_class))
        )


def test_validation_does_not_restart_an_endless_streams_workers(seen):
    def counting():
        x, y = rows(1000)
        x[:, 0, 1] = torch.arange(1000)
        return itertools.cycle(zip(x, y, strict=True))

    data = DataLoader(Stream(counting), 100, num_workers=1, persistent_workers=True)
    arguments = {"prior_epochs": None, "diffusion_epochs": None, "trainer": {"max_steps": 4}}
    regressor(model="prior", **arguments).fit(data)
    assert [int(each[0, 0, 1]) // 100 for each in seen] == [0, 1, 2, 3]


def test_rows_that_a_sampler_never_draws_are_never_read():
    x, y = rows(300)
    sampler = torch.utils.data.WeightedRandomSampler([1.0] * 200 + [0.0] * 100, 200)
    model = regressor(prior_epochs=1).fit(DataLoader(TensorDataset(x, y), 50, sampler=sampler))
    assert model.calibrate(x[200:], y[200:]).fitted_["n_level"] == 100


def test_sorted_rows_are_validated_on_a_sample():
    x, y = rows(5000)
    noise = torch.linspace(0, 3, 5000) * rows(5000, 1)[0][:, 0, 0]
    model = regressor(model="prior", prior_epochs=2, diffusion_epochs=None).fit(x, y + noise)
    assert model.validation_metrics_["validation_rmse"] == pytest.approx(
        noise.std().item(), rel=0.1
    )


def test_arrays_of_any_shape_are_a_dataset():
    x, y = rows(300)
    labels, named = np.where(y > 0, "up", "down"), {"past": x.numpy(), "more": np.ones((300, 1))}
    model = CARDClassifier(model="prior", prior_epochs=15).fit(named, labels)
    assert (model.predict(named) == labels).mean() > 0.9
    with pytest.raises(CardcpError, match="trained on all of these"):
        model.calibrate(named, labels)


def test_a_group_is_held_out_whole(seen):
    data = Augmented(200, lambda x, y, row: Batch(x, y, group=row // 10))
    regressor(prior_epochs=1, model="prior", diffusion_epochs=None).fit(data)
    groups = (1000 * torch.cat(seen)[:, 0, 1]).round().long().unique() // 10
    assert groups.bincount().unique().tolist() == [0, 10]


@pytest.mark.parametrize("backbone", ["auto", Summing])
def test_weights_decide_which_rows_count(backbone):
    x, y = rows(600)
    wrong = torch.arange(600) % 2
    items = [Batch(*each) for each in zip(x, y + 10 * wrong, range(600), 1 - wrong, strict=True)]
    new, truth = rows(100, 1)
    assert (
        abs((regressor(backbone).fit(DataLoader(items, 64)).predict(new) - truth.numpy()).mean())
        < 0.3
    )


def simulated():
    while True:
        x = torch.randn(4, 2)
        yield x, x[:, 0].sum() + 0.1 * torch.randn(())


@pytest.mark.parametrize("backbone", ["auto", Summing])
def test_an_endless_stream_trains_for_max_steps(backbone, seen):
    data = DataLoader(Stream(simulated), 16)
    model = regressor(backbone, prior_epochs=None, trainer={"max_steps": 100}).fit(data)
    x, y = rows(200, 2)
    check(model, TensorDataset(*rows(200, 1)), x, y)
    assert len(seen) == (0 if backbone == "auto" else 100)


def batches_for_ever():
    return DataLoader(Stream(lambda: itertools.repeat(rows(50_000))), None)


@pytest.mark.parametrize(
    ("data", "backbone", "said"),
    [
        (batches_for_ever(), Summing, "max_steps"),
        (TensorDataset(*rows(50), torch.ones(50)), Summing, "has 3 parts"),
        (TensorDataset(rows(50)[0]), Summing, "no targets"),
        (TensorDataset(*rows(50)), Summing(3), r"gives shape \(50, 3\).*needs \(50, 1\)"),
        (TensorDataset(*rows(50)), nn.Linear(5, 1), "cannot read a batch's x"),
        (DataLoader(Stream(lambda: [(rows(9)[0], rows(8)[1])] * 9), None), Summing, "8 rows"),
        (DataLoader(Stream(lambda: [(rows(9)[0], rows(8)[1])] * 9), None), "auto", "row of y"),
        (Subset(ragged(50, 0), range(50)), Summing, "collate_fn"),
        (TensorDataset(rows(50)[0], torch.full((50,), torch.nan)), "auto", "NaN"),
        (Stream(list), "auto", "no rows"),
    ],
)
def test_bad_input_is_refused_before_training(data, backbone, said, seen):
    with pytest.raises(CardcpError, match=said):
        regressor(backbone).fit(data)
    assert not seen


class Hooked(pl.LightningDataModule):
    """Its loaders give dicts of another form, and only the hooks make pairs of them."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare_data")

    def setup(self, stage):
        self.calls.append(stage)
        items = [{"past": x, "next": y} for x, y in zip(*rows(1000), strict=True)]
        self.train, self.val, self.test = torch.utils.data.random_split(items, [600, 200, 200])

    def teardown(self, stage):
        self.calls.append(f"teardown {stage}")

    def on_before_batch_transfer(self, batch, index):
        return batch["past"], batch["next"]

    def on_after_batch_transfer(self, batch, index):
        self.calls.append(self.trainer.training)
        return batch[0], batch[1] + 100

    def train_dataloader(self):
        return DataLoader(self.train, 64, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val, 64)

    def test_dataloader(self):
        return DataLoader(self.test, 64)


def test_a_datamodules_hooks_are_called_in_every_stage():
    data = Hooked()
    model = regressor().fit(data)
    assert data.calls[:3] == ["prepare_data", "fit", "test"] and "teardown fit" in data.calls
    assert data.calls.count(True) == 15 * 7  # the steps: 420 rows in batches of 64
    assert model.calibrate(data).covers(data).mean() > 0.8
    assert model.predict(data).mean() == pytest.approx(100, abs=0.5)


def test_images_with_numbers_as_targets_are_images(tmp_path):
    generator = torch.Generator().manual_seed(0)
    y = torch.rand(260, generator=generator)
    x = (y.view(-1, 1, 1, 1) + 0.2 * torch.rand(260, 1, 8, 8, generator=generator)) / 1.2
    model = CARDRegressor(prior_epochs=8, diffusion_epochs=2).fit(TensorDataset(x[:200], y[:200]))
    assert any(isinstance(layer, nn.Conv2d) for layer in model.predictor_.modules())
    model.save(tmp_path / "saved")
    assert np.abs(cardcp.load(tmp_path / "saved").predict(x[200:]) - y[200:].numpy()).mean() < 0.1


def test_features_on_disk_give_the_same_model(monkeypatch):
    def fitted():
        return regressor("auto", prior_epochs=2).fit(TensorDataset(*rows(100))).predict(rows(5)[0])

    in_memory = fitted()
    monkeypatch.setattr("cardcp.data.cache.IN_MEMORY", 10)
    assert np.array_equal(fitted(), in_memory)


def test_a_loss_of_ones_own_trains_the_prior(tmp_path):
    x, y = rows(600)
    skewed = TensorDataset(x, y + 10 * (torch.arange(600) % 5 == 0))  # mean 2, median 0
    settings = {"model.prior.loss": nn.L1Loss(), "model.prior.lr": 0.03}
    for backbone in ("auto", Summing):
        model = CARDRegressor(model="prior", backbone=backbone, prior_epochs=20, settings=settings)
        model.fit(skewed).save(tmp_path / "saved")
        loaded = cardcp.load(tmp_path / "saved", backbone_class=Summing)
        assert abs((loaded.predict(x) - y.numpy()).mean()) < 0.6


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5), st.booleans())
def test_torchs_own_collate_takes_a_batchs_items(lengths, weighted):
    items = [
        Batch({"n": torch.tensor(n)}, 1.0 * n, weight=n if weighted else None) for n in lengths
    ]
    (batch,) = DataLoader(items, len(items))
    assert batch.x["n"].tolist() == batch.y.tolist() == lengths and batch.id is None
    assert (batch.weight is not None) == weighted
