import os

import pytest

import trialyard as ty
from support.browser import HOSTILE, texts
from support.stored import stored
from trialyard.web import notebook


def test_it_says_how_many_trials_and_columns_it_leaves_out(tmp_path):
    trials = [({f"p{k}": n for k in range(notebook.PARAMETERS + 3)}, [{"loss": n}]) for n in range(30)]
    table = ty.load(stored(tmp_path, trials))._repr_html_()
    assert table.count("<tr>") == 1 + notebook.ROWS
    assert "and 10 more" in table and "3 more columns" in table


@pytest.mark.slow
def test_a_real_kernel_displays_results_as_a_table_of_text(tmp_path, browser):
    from jupyter_client import KernelManager

    trials = [({"note": note}, [{"loss": loss}]) for note, loss in [("<b>bold</b>", 2), ("$x$", 1)]]
    path, shown = stored(tmp_path, [*trials, ({}, [], "It broke.")], name=HOSTILE), []
    kernel = KernelManager(
        transport="ipc", ip=str(tmp_path / "k"), connection_file=str(tmp_path / "kernel.json")
    )
    kernel.start_kernel(env=os.environ | {"IPYTHONDIR": str(tmp_path / "ipython")})
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        cell = f"import trialyard as ty\nty.load({str(path)!r})"
        assert (
            client.execute_interactive(cell, output_hook=shown.append, timeout=120)["content"]["status"]
            == "ok"
        )
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)

    (output,) = [each["content"]["data"] for each in shown if each["msg_type"] == "execute_result"]
    assert output["text/plain"].startswith("Results(2 completed, 1 failed")
    (tmp_path / "cell.html").write_text(output["text/html"])
    browser.get((tmp_path / "cell.html").as_uri())
    assert texts(browser, "th")[:4] == ["trial", "status", "loss", "config/note"]
    assert texts(browser, "td:nth-child(4)") == ["$x$", "<b>bold</b>", ""]
    assert texts(browser, "b") == [HOSTILE] and not texts(browser, "img, script")
