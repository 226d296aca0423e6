"""Take the README's screenshot of a `kcur report` page. Chromium must be on PATH.

python scripts/screenshot_report.py report.html docs/report.png
"""

import argparse
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM_PATH = shutil.which("chromium") or shutil.which("chromium-browser")


@contextmanager
def launch_chromium():
    """Yield a headless browser that cannot resolve any host. Its sandbox is on, unless the user is root."""
    is_root = os.geteuid() == 0  # Chromium does not support its sandbox for root.
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM_PATH, chromium_sandbox=not is_root, args=flags
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("report", type=Path, help="the HTML file that `kcur report` wrote")
    parser.add_argument("output", type=Path, help="the image file to write")
    parser.add_argument("--dark", action="store_true", help="use the dark color scheme")
    options = parser.parse_args()
    with launch_chromium() as browser:
        color_scheme = "dark" if options.dark else "light"
        page = browser.new_page(viewport={"width": 1360, "height": 900}, color_scheme=color_scheme)
        page.goto(options.report.resolve().as_uri())
        page.wait_for_selector("#rows tr")
        page.screenshot(path=options.output)


if __name__ == "__main__":
    main()
