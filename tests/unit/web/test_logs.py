import subprocess
import sys
import textwrap


def run(source, folder, stderr=None):
    start = "import logging, os, pathlib, time\nfrom trialyard import logs\nlogs.FILE_BYTES = 1000\n"
    command = [sys.executable, "-c", start + textwrap.dedent(source)]
    subprocess.run(command, cwd=folder, stderr=stderr, check=True, timeout=120)


def test_a_log_keeps_a_few_old_files_and_its_newest_lines(tmp_path):
    source = """
        logs.log_to(pathlib.Path("a.log"))
        for number in range(1000):
            logging.info("line %d", number)
    """
    run(source, tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.log", "a.log.1", "a.log.2", "a.log.3"]
    assert all(each.stat().st_size <= 1000 for each in tmp_path.iterdir())
    assert (tmp_path / "a.log").read_text().endswith("line 999\n")


def test_standard_error_is_rotated_while_it_is_open(tmp_path):
    source = """
        os.write(2, b"x" * 5000 + b"end")
        logs.bound_stderr(pathlib.Path("a.err"))
        while not os.path.exists("a.err.1") or os.path.getsize("a.err.1") < 1000:
            time.sleep(0.01)
        os.write(2, b"later")
    """
    with (tmp_path / "a.err").open("w") as file:
        run(source, tmp_path, file)
    assert (tmp_path / "a.err").read_text() == "later"
    assert (tmp_path / "a.err.1").read_text() == "x" * 997 + "end"
