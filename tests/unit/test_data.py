import gzip
import hashlib
import pkgutil
import socket
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import yaml
from frames import rows_of, training_rows
from hypothesis import given
from hypothesis import strategies as st

from cardcp import CardcpError
from cardcp.data.meps import ALWAYS_ANSWERED, MAY_NOT_APPLY, NUMBERS, SCHOOLING, USES
from cardcp.data.number_files import read_numbers

CONF = Path(__file__).resolve().parents[2] / "conf"
CONTENT = b"1 2\n3 4\n" * 10_000
SHA256 = hashlib.sha256(CONTENT).hexdigest()


def published(name, **changes):
    settings = yaml.safe_load((CONF / "data" / f"{name}.yaml").read_text())
    return pkgutil.resolve_name(settings.pop("_target_"))(**settings | changes)


def pairs(address, name, root):
    """A data set of two columns, which is to be downloaded."""
    keys = {"file": "set/file", "url": f"{address}/{name}", "sha256": SHA256, "rows": 20_000}
    return published("yacht", root=str(root), columns=2, target="x1", **keys)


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
    order = data.order(data.rows)
    assert round(data.test * data.rows) == count and order[-count:][:4].tolist() == first
    assert sorted(order) == list(range(data.rows))


def test_preprocessing_sees_only_training_rows():
    data = published("toy_quadratic", rows=50)
    data.setup()
    for encoded in training_rows(data):
        assert (encoded.mean(), encoded.std(correction=0)) == pytest.approx((0, 1), abs=1e-6)


def test_categories_constants_and_several_targets(tmp_path):
    values = np.random.default_rng(0).normal(size=(90, 18))
    values[:, [0, 1]], values[:, [8, 11, 12]] = np.arange(90)[:, None] % 3, 0.998
    np.savetxt(tmp_path / "data.txt", values)
    both = ["compressor_decay", "turbine_decay"]
    for target, outputs in (("compressor_decay", 1), (both, 2)):
        data = published("naval", path=str(tmp_path), rows=90, target=target, scaling="plain")
        data.setup()
        x, y = training_rows(data)
        assert (x.shape[1], y.shape[1]) == (12 + 2 + 2, outputs) and x.abs().max() < 5


def test_year_is_read_from_its_archive_with_the_target_first(server, tmp_path):
    folder, address = server
    lines = "".join(f"{1900 + i}," + ",".join([str(i / 2)] * 90) + "\n" for i in range(100))
    with zipfile.ZipFile(folder / "year.zip", "w") as archive:
        archive.writestr("YearPredictionMSD.txt", lines)
    sha256 = hashlib.sha256((folder / "year.zip").read_bytes()).hexdigest()
    data = published("year", root=str(tmp_path), url=f"{address}/year.zip", sha256=sha256, rows=100)
    data.setup()
    assert data.read().x0.tolist() == list(range(1900, 2000))
    x, y = rows_of(data.test_dataloader())
    assert x.shape == (10, 90) and y.min() > training_rows(data)[1].max()  # the last rows test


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


def test_a_download_shows_progress_and_is_then_reused(call, server, tmp_path):
    folder, address = server
    np.savetxt(folder / "file", np.random.default_rng(0).random((308, 7)))
    content = (folder / "file").read_bytes()
    keys = ["data=yacht", "data.root=root", f"data.url={address}/file", "model=prior"]
    keys += [f"data.sha256='{hashlib.sha256(content).hexdigest()}'", "model.prior.epochs=1"]
    assert "Download" in call("train", *keys, "model.prior.tiles=false", "run=run").ok().err
    assert (tmp_path / "root/UCI_Datasets/yacht/data/data.txt").read_bytes() == content
    (folder / "file").unlink()
    assert "Download" not in call("evaluate", "run=run", "data.root=root").ok().err


def test_a_read_only_root_sends_the_download_to_the_cache(server, tmp_path, monkeypatch):
    (server[0] / "file").write_bytes(CONTENT)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda _: tmp_path / "cache")
    monkeypatch.setattr("os.access", lambda *_: False)  # root may write anywhere
    assert pairs(server[1], "file", tmp_path).read().shape == (20_000, 2)
    assert (tmp_path / "cache/set/file").read_bytes() == CONTENT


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
    x, y = training_rows(data)
    assert x.shape[1] == width - 1 and y.is_floating_point() and len(y.unique()) == 3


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
        pairs(address, name, tmp_path / "root").read()
    assert not [path for path in tmp_path.glob("root/**/*") if path.is_file()]


def test_no_network_says_which_file_goes_where(tmp_path):
    with socket.socket() as closed, pytest.raises(CardcpError) as error:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/data.txt"
        published("yacht", root=str(tmp_path), url=url).setup()
    assert url in str(error.value)
    assert str(tmp_path / "UCI_Datasets/yacht/data/data.txt") in str(error.value)


def test_corners_has_64_modes_around_its_input():
    table = published("corners", rows=2000).read()
    offsets = table.drop(columns="x").sub(table["x"], axis=0)
    assert len((offsets > 0).drop_duplicates()) == 64
    assert (offsets.abs() - 1).to_numpy().std() == pytest.approx(0.2, abs=0.01)
