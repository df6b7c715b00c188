import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from fastdeploy_dp.procs.logs import LogReader, rotated_path


@given(st.lists(st.sampled_from(["write", "write", "rotate", "read"]), max_size=30))
def test_each_line_comes_once_and_in_order_across_rotations(steps):
    with tempfile.TemporaryDirectory() as folder, closing(LogReader(path := Path(folder, "log"))) as reader:
        written, seen, unseen_rotations = [], [], 0
        for step in [*steps, "read"]:
            if step == "write":
                written.append(b"line %d" % len(written))
                with path.open("ab") as file:
                    file.write(written[-1] + b"\n")
            elif step == "read":
                seen += reader.new_lines()
                unseen_rotations = 0
            elif path.exists() and not unseen_rotations:  # a second one would delete unread lines
                path.replace(rotated_path(path))
                unseen_rotations += 1
        assert seen == written


def test_half_a_line_waits_for_its_end_and_an_emptied_file_is_read_anew(tmp_path):
    (path := tmp_path / "log").write_bytes(b"one\ntw")
    with closing(LogReader(path)) as reader:
        assert list(reader.new_lines()) == [b"one"]
        path.write_bytes(b"one\ntwo\n")
        assert list(reader.new_lines()) == [b"two"]
        path.write_bytes(b"new\n")
        assert list(reader.new_lines()) == [b"new"]
