"""Headless Chromium, driven through the chromedriver on PATH so that Selenium downloads nothing."""

import os
import shutil

from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.needs import needs

_FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser(webdriver.Chrome):
    def __init__(self, profile):
        options = webdriver.ChromeOptions()
        options.binary_location = needs(shutil.which("chromium"), "install chromium")
        driver = needs(shutil.which("chromedriver"), "install chromium-driver")
        as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
        for flag in [*_FLAGS, *as_root, f"--user-data-dir={profile}"]:
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
        super().__init__(options, webdriver.ChromeService(driver))

    def find(self, selector):
        return self.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """Read in one go, since the page may change between two calls."""
        script = "return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)"
        return self.execute_script(script, selector)

    def pretend(self, width, height, scheme="light"):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
