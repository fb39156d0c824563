"""Make the pictures of `ckpt report` in docs/images.

    cargo build && .venv/bin/python scripts/screenshots/report.py SCRATCH

It needs the environment of `scripts/test --interop`, and downloads two models of 270 MB.
"""

import os
import subprocess
import sys
from pathlib import Path

import inputs
from chromium import chromium
from playwright.sync_api import Browser

REPOSITORY = Path(__file__).resolve().parents[2]
CKPT = Path(os.environ.get("CARGO_TARGET_DIR", REPOSITORY / "target")).resolve() / "debug/ckpt"
WIDTH, SCALE = 1240, 1.25


def photograph(browser: Browser, name: str, paths: list[Path], scheme: str, hidden: str) -> None:
    """The report of `paths`, less the parts that the selector `hidden` matches."""
    report = paths[0].with_name(f"{name}.html")
    command = [str(CKPT), "report", *(path.name for path in paths), "--force", "-o", report.name]
    subprocess.run(command, cwd=report.parent, check=True)
    viewport = {"width": WIDTH, "height": 100}
    with browser.new_page(viewport=viewport, device_scale_factor=SCALE, color_scheme=scheme) as page:
        page.goto(report.as_uri())
        page.add_style_tag(content=f"footer, {hidden} {{ display: none }}")
        page.screenshot(path=REPOSITORY / f"docs/images/{name}.png", full_page=True)


def main() -> None:
    scratch = Path(sys.argv[1]).resolve()
    model, base = inputs.real_model(scratch), inputs.real_model(scratch, inputs.MODEL.removesuffix("-Instruct"))
    run = inputs.blown_up_run(scratch)
    (REPOSITORY / "docs/images").mkdir(exist_ok=True)
    with chromium() as browser:
        hidden = "section:not(#bytes, #norms, #tensors), figure:nth-child(n+4), .listing tr:nth-child(n+6), .more"
        photograph(browser, "report-model", [model], "light", hidden)
        photograph(browser, "report-pair", [base, model], "light", "section:not(#layers, #differences), .listing")
        photograph(browser, "report-run", [run], "dark", "section:not(#updates, #norms)")


if __name__ == "__main__":
    main()
