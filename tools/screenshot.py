"""Makes docs/serve.jpg: the server's page, on scikit-image's samples that are CC0 or in the public domain.

It needs the dev extra, scikit-image and Chromium, and downloads the default model.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import skimage.data
from playwright.sync_api import expect, sync_playwright

_OUT = Path(__file__).resolve().parent.parent / "docs" / "serve.jpg"
_SAMPLES = (
    "astronaut.png brick.png camera.png chelsea.png clock_motion.png coffee.png coins.png grass.png gravel.png "
    "horse.png hubble_deep_field.jpg rocket.jpg"
)
_QUERY = "a rocket about to fly into space"


def main() -> None:
    command = [sys.executable, "-m", "vlp_jax.cli"]
    with tempfile.TemporaryDirectory() as folder:
        photos, index = Path(folder, "photos"), Path(folder, "my-index")
        photos.mkdir()
        for name in _SAMPLES.split():
            shutil.copy(Path(skimage.data.data_dir, name), photos)
        subprocess.run([*command, "index", str(photos), f"--out={index}"], check=True)
        with subprocess.Popen([*command, "serve", str(index), "--port=0"], stdout=subprocess.PIPE, text=True) as server:
            try:
                _capture(next(filter(None, (re.search(r"http://\S+", line) for line in server.stdout or ())))[0])
            finally:
                server.terminate()


def _capture(address: str) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1100, "height": 578}, device_scale_factor=1.5)
        page.goto(address)
        page.keyboard.type(f"{_QUERY}\n")
        expect(page.get_by_role("status")).to_contain_text(_QUERY)
        page.locator(".open").first.hover()
        page.wait_for_function("() => [...document.querySelectorAll('#grid img')].every(image => image.complete)")
        page.screenshot(path=_OUT, quality=85, animations="disabled")


if __name__ == "__main__":
    main()
