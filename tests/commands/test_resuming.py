import ehrbert
from ehrbert.commands.resuming import read_once


def test_kept_events_serve_only_the_same_files_and_options(tmp_path, caplog):
    export, progress = tmp_path / "export", tmp_path / "progress"
    ehrbert.simulate(export, patients=20)
    (export / "loop").symlink_to(export)
    progress.mkdir()

    def is_reused(**options):
        caplog.clear()
        (tmp_path / "work").mkdir(exist_ok=True)
        with caplog.at_level("INFO", "ehrbert"):
            assert len(read_once(export, tmp_path / "work", progress, options).people) == 20
        assert len(list(progress.iterdir())) == 1
        return "is read already" in caplog.text

    assert [is_reused(), is_reused(), is_reused(date_order="dmy"), is_reused(date_order="dmy")] == [False, True] * 2
    (export / "measurement.csv").write_bytes((export / "measurement.csv").read_bytes())
    assert [is_reused(date_order="dmy"), is_reused(date_order="dmy")] == [False, True]
    next(progress.glob("*/data/*.parquet")).write_bytes(b"")
    assert not is_reused(date_order="dmy")
