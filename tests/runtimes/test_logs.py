from hypothesis import given
from hypothesis import strategies as st

from stoker.runtimes.keeper import logs


@given(st.lists(st.binary(min_size=1, max_size=40), max_size=20), st.integers(-900, 900))
def test_an_offset_means_the_same_byte_after_rotation(tmp_path_factory, writes, offset):
    folder = tmp_path_factory.mktemp("log")
    followed, position = b"", 0
    for data in writes:
        logs.Writer(folder, segment=30).write(data)
        fresh, position = logs.read(folder, position)
        followed += fresh
    whole = b"".join(writes)
    assert followed == whole
    data, _ = logs.read(folder, offset)
    assert whole[offset:].endswith(data)
    assert len(data) >= min(60, len(whole[offset:]))
    assert len(list(folder.iterdir())) <= logs.KEPT_SEGMENTS


def test_a_log_that_cannot_be_written_costs_only_its_lines(tmp_path):
    (tmp_path / "file").touch()
    logs.Writer(tmp_path / "file/log").write(b"lost")
    assert logs.read(tmp_path / "file/log", -100) == (b"", 0)
