import pytest

from cardcp import CardcpError
from cardcp.tables import Dialect, read_table


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_many_nuls_in_cells_are_not_taken_for_utf_16(tmp_path, encoding):
    (path := tmp_path / "t.csv").write_bytes(("town,y\n" + "Zürich\0,1.5\n" * 40).encode(encoding))
    with pytest.raises(CardcpError, match="line 2 holds a NUL"):
        read_table(path, Dialect(), {})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("name", ["名前", "£ ½ °", "x" * 2046 + "😀"], ids=["cjk", "signs", "long"])
def test_a_header_of_any_characters(tmp_path, encoding, name):
    (path := tmp_path / "t.csv").write_bytes(f"{name},y\nz,1\nw,2\n".encode(encoding))
    assert [*read_table(path, Dialect(), {}).frame] == [name, "y"]
