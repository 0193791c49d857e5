"""Headless Chromium, from PATH."""

import os
import shutil
from contextlib import contextmanager

import pytest

HOSTILE = "<script>document.title='run'</script><img src=x onerror=\"document.title='run'\">"

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,1000",
]


@contextmanager
def chromium():
    webdriver = pytest.importorskip("selenium.webdriver")
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


def texts(browser, selector, field="innerText"):
    """Read in one step, since the page may be drawn again at any moment."""
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each[arguments[1]])"
    return browser.execute_script(script, selector, field)


def complaints(browser):
    """Script errors, blocked content and failed requests."""
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]
