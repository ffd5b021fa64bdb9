import gzip
import hashlib
import socket
import zipfile
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cardcp.data import download as downloads
from cardcp.data.batches import Batches, Folds
from cardcp.data.meps import ALWAYS_ANSWERED, MAY_NOT_APPLY, MEPS, NUMBERS, SCHOOLING, USES
from cardcp.data.number_files import read_numbers
from cardcp.data.published import Published
from cardcp.data.splits import Shares
from cardcp.data.toys import Corners, Toy
from cardcp.errors import CardcpError
from cardcp.progress import silent
from cardcp.ranks import Ranks
from cardcp.runs.registry import CONF

CONTENT = b"1 2\n3 4\n" * 10_000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


def published(name, **changes):
    settings = yaml.safe_load((CONF / "data" / f"{name}.yaml").read_text())
    cls = MEPS if settings.pop("_target_").endswith("MEPS") else Published
    return cls(**settings | changes)


@pytest.mark.parametrize(
    ("name", "split", "first", "count"),
    [
        ("concrete", 0, [87, 751, 655, 942], 103),
        ("concrete", 19, [212, 908, 49, 994], 103),
        ("protein", 4, [39285, 15115, 2476, 1479], 4573),
        ("year", 0, [463715, 463716, 463717, 463718], 51630),
    ],
)
def test_test_rows_are_the_papers(name, split, first, count):
    data = published(name, split=split)
    train, calibration, test = Shares(data.test, 0.2, split).at_random(data.order(data.rows))
    assert (test[:4].tolist(), len(test)) == (first, count)
    assert sorted([*train, *calibration, *test]) == list(range(data.rows))


def test_preprocessing_sees_only_training_rows():
    data = Toy(shape="quadratic", rows=50, target="y")
    data.setup()
    for encoded in data.encoded:
        assert (encoded.mean(), encoded.std(correction=0)) == pytest.approx((0, 1), abs=1e-6)
    torch.testing.assert_close(
        data.preprocessing.units.decode(data.encoded.y), data.train_rows.y, atol=1e-4, rtol=0
    )


def test_categories_constants_and_several_targets(tmp_path):
    values = np.random.default_rng(0).normal(size=(90, 18))
    values[:, [0, 1]], values[:, [8, 11, 12]] = np.arange(90)[:, None] % 3, 0.998
    np.savetxt(tmp_path / "data.txt", values)
    both = ["compressor_decay", "turbine_decay"]
    for target, outputs in (("compressor_decay", 1), (both, 2)):
        data = published("naval", path=str(tmp_path), rows=90, target=target, scaling="plain")
        data.setup()
        assert (data.preprocessing.inputs, data.preprocessing.outputs) == (12 + 2 + 2, outputs)
        assert data.encoded.x.abs().max() < 5


def test_year_is_read_from_its_archive_with_the_target_first(server, tmp_path):
    folder, address = server
    lines = "".join(f"{1900 + i}," + ",".join([str(i / 2)] * 90) + "\n" for i in range(100))
    with zipfile.ZipFile(folder / "year.zip", "w") as archive:
        archive.writestr("YearPredictionMSD.txt", lines)
    sha256 = hashlib.sha256((folder / "year.zip").read_bytes()).hexdigest()
    data = published("year", root=str(tmp_path), url=f"{address}/year.zip", sha256=sha256, rows=100)
    data.setup()
    assert data.test_rows.y[:, 0].tolist() == list(range(1990, 2000))
    assert data.test_rows.x.shape == (10, 90)


@given(
    rows=st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 3), min_size=1, max_size=5),
    separator=st.sampled_from([" ", "\t", " \t ", ",", ", ", ";"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    zipped=st.booleans(),
)
def test_a_resaved_file_reads_the_same(
    tmp_path_factory, rows, separator, newline, encoding, zipped
):
    raw = newline.join(separator.join(map(repr, row)) for row in rows).encode(encoding)
    path = tmp_path_factory.mktemp("table") / ("data.gz" if zipped else "data.txt")
    path.write_bytes(gzip.compress(raw) if zipped else raw)
    np.testing.assert_array_equal(read_numbers(path, "abc").values, rows)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n4 5", "line 2 should hold 3 numbers"),
        ("1 2 3\n4 x 6\n7 8 9", "line 2 should hold 3 numbers"),
        ("1 2 3\n4 nan 6", "no finite b in row 2"),
        ("<html>Not found</html>", "line 1"),
        ("a b c\n1 2 3 4\n5 6 7 8", "line 2 should hold 3 numbers"),
        ("", "it is empty"),
    ],
)
def test_a_bad_file_is_refused_by_line(tmp_path, text, message):
    (tmp_path / "data.txt").write_text(text)
    with pytest.raises(CardcpError, match=message):
        read_numbers(tmp_path / "data.txt", "abc")


def test_a_header_places_the_columns(tmp_path):
    (tmp_path / "data.csv").write_text("C;id;A;B\n3,5;9;1;2\n")
    assert read_numbers(tmp_path / "data.csv", "abc").values.tolist() == [[1, 2, 3.5]]


def test_a_download_shows_progress_and_is_then_reused(server, tmp_path):
    folder, address = server
    (folder / "file").write_bytes(CONTENT)
    seen = []

    @contextmanager
    def progress(label, total):
        seen.append(-total)
        yield seen.append

    keys = {"file": "set/file", "url": f"{address}/file", "sha256": SHA256, "columns": 2}
    data = Published(root=str(tmp_path / "root"), target="x1", **keys)
    data.progress = progress
    assert data.read().values.shape == (20_000, 2)
    assert (tmp_path / "root/set/file").read_bytes() == CONTENT
    assert len(seen) > 2 and sum(seen) == 0
    (folder / "file").unlink()
    assert data.read().values.shape == (20_000, 2)


def test_a_read_only_root_sends_the_download_to_the_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr(downloads.os, "access", lambda *_: False)  # root may write anywhere
    assert downloads.destination(str(tmp_path), "file") == tmp_path / "cache/file"


def test_an_archive_of_several_files_is_checked_by_member_and_may_lie_unpacked(server, tmp_path):
    folder, address = server
    header, names = "AT,AP,AH,AFDP,GTEP,TIT,TAT,TEY,CDP,CO,NOX\n", published("gas_turbine").members
    texts = [(header + f"{'1,' * 10}{year}\n" * 4).encode() for year in range(5)]
    with zipfile.ZipFile(folder / "gas.zip", "w") as archive:
        for name, text in zip(names, texts, strict=True):
            archive.writestr(name, text)
            (folder / f"{name}.gz").write_bytes(gzip.compress(text))
    keys = {"root": str(tmp_path / "root"), "url": f"{address}/gas.zip", "rows": 20}
    with pytest.raises(CardcpError, match="wrong checksum"):
        published("gas_turbine", **keys).read()
    sums = [hashlib.sha256(text).hexdigest() for text in texts]
    for source in ({"sha256": sums}, {"path": str(folder)}):
        values = published("gas_turbine", **keys, **source).read().values
        assert values[:, -1].tolist() == np.arange(5).repeat(4).tolist()


@pytest.mark.parametrize(
    ("name", "width"), [("blog", 281), *((f"facebook_{i}", 54) for i in range(1, 6))]
)
def test_comment_counts_are_read_from_their_archives(server, tmp_path, name, width):
    folder, address = server
    member = published(name).members[0]
    with zipfile.ZipFile(folder / "set.zip", "w") as archive:
        archive.writestr(f"__MACOSX/{member}", "stub")
        archive.writestr(member, "".join(f"{'0,' * (width - 1)}{i % 3}\n" for i in range(30)))
    data = published(name, root=str(tmp_path), url=f"{address}/set.zip", sha256=None, rows=30)
    data.setup()
    assert (data.task, data.preprocessing.inputs) == ("regression", width - 1)
    assert set(data.train_rows.y.flatten().tolist()) == {0, 1, 2}


@pytest.mark.parametrize(("panel", "year"), [(19, 15), (20, 15), (21, 16)])
def test_meps_needs_its_agreement_and_keeps_the_right_rows(server, tmp_path, panel, year):
    folder, address = server
    names = (*NUMBERS, *USES, *ALWAYS_ANSWERED, *MAY_NOT_APPLY, *SCHOOLING, "SEX", "RACEV2X")
    frame = pd.DataFrame({name.format(year): np.arange(40.0) % 2 for name in names})
    frame["PANEL"], frame["HISPANX"] = float(panel), 2.0
    frame.loc[0, "PANEL"], frame.loc[1, "REGION53"], frame.loc[2, "HIDEG"] = 18, -1, -9
    frame.loc[3, f"ERTOT{year}"], frame.loc[4, "PREGNT53"] = -1, -1  # the last is kept
    pyreadstat.write_xport(frame, str(tmp_path / "file.ssp"), file_format_version=5)
    with zipfile.ZipFile(folder / "meps.zip", "w") as archive:
        archive.write(tmp_path / "file.ssp", published(f"meps_{panel}").members[0])
    keys = {"root": str(tmp_path / "root"), "url": f"{address}/meps.zip"}
    with pytest.raises(CardcpError, match=r"data\.agree=true"):
        published(f"meps_{panel}", **keys).setup()
    assert not (tmp_path / "root").exists()
    data = published(f"meps_{panel}", **keys, agree=True)
    assert data.read().values[:, -2:].tolist() == [[0, 0], [1, 5]] * 18
    data.setup()
    assert sum(column.kind == "category" for column in data.preprocessing.features) == 36


@pytest.mark.parametrize(
    ("name", "message"), [("file?cut", "checksum"), ("page", "checksum"), ("absent", "reached")]
)
def test_a_bad_download_leaves_nothing(server, tmp_path, name, message):
    folder, address = server
    (folder / "file").write_bytes(CONTENT)
    (folder / "page").write_text("<html>Please log in</html>")
    with pytest.raises(CardcpError, match=message):
        downloads.download(f"{address}/{name}", tmp_path / "root/file", SHA256, silent)
    assert not list((tmp_path / "root").glob("*"))


def test_no_network_says_which_file_goes_where(tmp_path):
    with socket.socket() as closed, pytest.raises(CardcpError) as error:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/data.txt"
        published("yacht", root=str(tmp_path), url=url).setup()
    assert url in str(error.value)
    assert str(tmp_path / "UCI_Datasets/yacht/data/data.txt") in str(error.value)


@given(st.integers(10, 200), st.integers(1, 64), st.sampled_from([(8, 2), (5, 1), (2, 1)]))
def test_members_never_train_on_their_held_out_rows_or_on_a_lone_row(n, batch_size, design):
    folds = Folds.cross(torch.arange(n), *design, seed=0)
    assert (folds.held_out.sum(0) == design[1]).all()
    batches = Batches(torch.arange(n), torch.arange(n), folds, batch_size, 0, Ranks())
    epoch = list(batches)
    assert len(epoch) == len(batches)
    for batch in epoch:
        assert not folds.held_out.gather(1, batch.x).any()
        assert 2 <= batch.x.shape[1] <= max(batch_size, 3)
    for rows in torch.cat([batch.x for batch in epoch], 1):
        assert len(rows.unique()) == len(rows)


@given(st.integers(20, 120), st.integers(1, 64), st.integers(2, 5))
def test_ranks_share_each_batch_and_every_row_counts_once(n, batch_size, size):
    rows, folds = torch.arange(n), Folds.single(torch.arange(n), 0, seed=0)
    ranks = [Batches(rows, rows, folds, batch_size, 0, Ranks(rank, size)) for rank in range(size)]
    steps = list(zip(*ranks, strict=True))
    assert sorted(row for step in steps for b in step for row in b.x[0].tolist()) == rows.tolist()
    for step in steps:
        assert min(batch.x.numel() for batch in step) >= 2
        averaged = sum(batch.weight * batch.x.double().mean() for batch in step) / size
        assert averaged == pytest.approx(torch.cat([b.x for b in step], 1).double().mean())


def test_corners_has_64_modes_around_its_input():
    table = Corners(rows=2000, target="y0").read()
    offsets = table.drop(columns="x").sub(table["x"], axis=0)
    assert len((offsets > 0).drop_duplicates()) == 64
    assert (offsets.abs() - 1).to_numpy().std() == pytest.approx(0.2, abs=0.01)
