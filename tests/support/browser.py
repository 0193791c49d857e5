"""Headless Chromium, from PATH."""

import os
import shutil
from contextlib import contextmanager

import pytest

from support.cluster import wait_until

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
def chromium(profile=None):
    """With the same `profile` folder, a second one is the first after a restart."""
    webdriver = pytest.importorskip("selenium.webdriver")
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (browser and driver):
        pytest.skip("chromium and chromedriver are not on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in _FLAGS + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    if profile:
        options.add_argument(f"--user-data-dir={profile}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
        yield started


def texts(browser, selector, field="innerText"):
    """Read in one step, since the page may be drawn again at any moment."""
    script = "return [...document.querySelectorAll(arguments[0])].map((each) => each[arguments[1]])"
    return browser.execute_script(script, selector, field)


def complaints(browser):
    """Script errors, blocked content and failed requests."""
    return [entry["message"] for entry in browser.get_log("browser") if entry["level"] == "SEVERE"]


def shows(browser, selector, words="", field="textContent"):
    """Waits until some element holds the words, and returns the texts of all that do."""

    def found():
        return [text for text in texts(browser, selector, field) if words in text]

    try:
        return wait_until(found, f"{words!r} in {selector}", 60)
    except AssertionError as error:
        raise AssertionError(
            f"{error} It has {texts(browser, selector, field)}. {complaints(browser)}"
        ) from None


def element(browser, selector, words=""):
    shows(browser, selector, words)
    script = """
        const all = [...document.querySelectorAll(arguments[0])];
        const found = all.find((each) => each.textContent.includes(arguments[1]));
        found.scrollIntoView({ block: "center" });
        return found;
    """
    return browser.execute_script(script, selector, words)


def click(browser, selector, words=""):
    element(browser, selector, words).click()


def sign_in(browser, token):
    click(browser, "button", "Sign in")
    element(browser, "#token").send_keys(f"{token}\n")
    shows(browser, "#session", "Sign out")


def emulate(browser, width=1280, height=1000, scheme="light"):
    size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 700}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})


def chart(browser, title):
    """Scrolls to a plot, and returns what ECharts has drawn: its `series`, `xAxis`, `yAxis` and `texts`."""
    script = """
        const box = [...document.querySelectorAll(".chart")].find((each) => each.ariaLabel === arguments[0]);
        box?.scrollIntoView({ block: "center" });
        const option = box && echarts.getInstanceByDom(box)?.getOption();
        if (!option) return null;
        const { series, xAxis: [xAxis], yAxis: [yAxis] } = option, note = box.nextSibling.textContent;
        const texts = [...box.querySelectorAll("text")].map((each) => each.textContent);
        return JSON.parse(JSON.stringify({ series, xAxis, yAxis, texts, note }));
    """
    return wait_until(lambda: browser.execute_script(script, title), f"the plot {title!r}", 60)


def cut_off(browser, width):
    """What reaches past the right edge, other than inside a box that scrolls."""
    script = """
        const isInBox = (each) => each.parentElement.closest(".scrolls, .chart, .code, #settings pre");
        return [...document.body.querySelectorAll("*")]
            .filter((each) => each.getBoundingClientRect().right > arguments[0] + 1 && !isInBox(each))
            .map((each) => each.outerHTML.slice(0, 100))
            .concat(document.documentElement.scrollWidth > arguments[0] ? ["the page"] : []);
    """
    return browser.execute_script(script, width)
