from fastdeploy_dp.procs import logs


def test_a_log_rotates_and_shows_control_characters_as_text(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(logs, "MAX_FILE_BYTES", 200)
    console = logs.Console()
    log = logs.Log(tmp_path, "rank 3", console)
    for number in range(50):
        log.write(f"line {number}")
    log.write(b"\x1b[2J\xff\rforged")
    console.close()
    assert sorted(file.name for file in tmp_path.iterdir()) == ["rank-3.log", "rank-3.log.1"]
    assert all(file.stat().st_size < 260 for file in tmp_path.iterdir())
    assert capfd.readouterr().err.endswith("[rank 3] line 49\n[rank 3] \\x1b[2J\ufffd\\rforged\n")
