"""The report in headless Chromium."""

import functools
import http.server
import runpy
import threading

import pytest
import torch
from safetensors.torch import save_file
from support import CORPUS, REPOSITORY, run

HOSTILE = "</script><img src=x onerror=\"document.title='ran'\">"
LAYERS = 12
DESKTOP = {"viewport": {"width": 1280, "height": 600}}
PHONE = {"viewport": {"width": 360, "height": 600}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    with runpy.run_path(str(REPOSITORY / "scripts/screenshots/chromium.py"))["chromium"]() as browser:
        yield browser


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    """Four saves, in the third of which layer 10 blows up. Each has hostile names and metadata."""
    folder = tmp_path_factory.mktemp("run")
    torch.manual_seed(0)
    weights = {HOSTILE: torch.randn(5000), "head.weight": torch.randn(30, 10)}
    for layer in range(LAYERS):
        weights[f"layers.{layer}.mlp.weight"] = torch.randn(8, 8 + layer)
        weights[f"layers.{layer}.attn.weight"] = torch.randn(4, 4).half()
        weights[f"layers.{layer}.{HOSTILE}"] = torch.randn(4)
    for step in range(1, 5):
        weights = {name: weight * 1.02 for name, weight in weights.items()}
        weights["layers.10.mlp.weight"] *= 500 if step == 3 else 1
        save_file(weights, folder / f"step_{step}.safetensors", {HOSTILE: f"{HOSTILE} {step}"})
    return sorted(folder.iterdir())


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a report. When the test ends, no page may have said anything or asked for anything."""
    noise, pages = [], []

    def visit(*args, **device):
        path = tmp_path / f"{len(pages)}.html"
        run("report", *args, "-o", path)
        page = browser.new_page(**device)
        pages.append(page)
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", lambda error: noise.append(str(error)))
        page.on("request", lambda request: request.url == path.as_uri() or noise.append(request.url))
        page.goto(path.as_uri())
        page.wait_for_load_state("networkidle")
        return page

    yield visit
    for page in pages:
        page.close()
    assert noise == []


def names(page):
    return page.locator("#tensors tbody td:first-child").all_inner_texts()


def settle(page):
    """Waits until the page has heard of any scrolling."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def sort_by(page, column):
    page.locator("#tensors").get_by_role("button", name=column).click()
    return names(page)


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_hostile_name_shows_as_text(visit, steps, count):
    page = visit(*steps[:count])
    page.fill("#tensors input", "</script>")
    assert HOSTILE in names(page)
    assert HOSTILE in page.inner_text("#metadata")
    page.locator(".map tr", has_text=HOSTILE).first.locator("td").nth(3).hover()
    assert page.inner_text("#tip").startswith(f"{HOSTILE}\nlayer 3: ")
    assert page.locator("img").count() == 0 and page.title().endswith("ckpt report")


def test_search(visit, steps):
    page = visit(steps[2])
    total = 2 + 3 * LAYERS
    assert len(names(page)) == 20
    assert page.inner_text("#tensors output") == f"20 of {total}"
    page.fill("#tensors input", "weight")
    assert page.inner_text("#tensors output") == f"20 of {1 + 2 * LAYERS} found"
    page.fill("#tensors input", "")
    page.get_by_role("button", name=f"Show {total - 20} more").click()
    assert len(names(page)) == total
    for query, found in [
        ("layers.1*.MLP", [f"layers.{layer}.mlp.weight" for layer in (1, 10, 11)]),
        ("layers.1 mlp", ["layers.1.mlp.weight"]),
        ("layer 1 weight", ["layers.1.attn.weight", "layers.1.mlp.weight"]),
        ("1 mlp", ["layers.1.mlp.weight"]),
        ("0.mlp", ["layers.0.mlp.weight"]),
        ("f16 .7.", ["layers.7.attn.weight"]),
        ("mlp larger", ["layers.10.mlp.weight"]),
        ("[", []),
    ]:
        page.fill("#tensors input", query)
        assert names(page) == found
        assert page.inner_text("#tensors output") == f"{len(found)} of {total}"


def test_a_search_for_a_layer_finds_no_other_layers_expert(visit, tmp_path):
    weights = {f"h.{layer}.experts.{expert}.w1": torch.ones(2) for layer in (1, 2, 11, 21) for expert in (0, 1)}
    save_file(weights, tmp_path / "model")
    page = visit(tmp_path / "model")
    page.fill("#tensors input", "Layer 1")
    assert names(page) == ["h.1.experts.0.w1", "h.1.experts.1.w1"]


def test_back_restores_the_search_and_the_table_together(visit, steps):
    page = visit(steps[2])
    page.fill("#tensors input", "attn")
    found = sort_by(page, "max")
    page.goto("about:blank")
    page.go_back()
    assert (page.input_value("#tensors input"), names(page)) == ("attn", found)

    page.click("nav >> text=Norms")
    page.fill("#tensors input", "head")
    page.go_back()
    assert (page.input_value("#tensors input"), names(page)) == ("head", ["head.weight"])


def test_a_histogram_has_an_axis_and_figures_on_hover_touch_and_focus(visit, tmp_path):
    save_file({"w": torch.tensor([-4.0] + [0.1] * 6 + [0.3] * 2 + [4.0])}, tmp_path / "model")
    last = "w\n3.75 to 4\n1 of 10 values (10%)"
    page = visit(tmp_path / "model", **DESKTOP)
    bars = page.locator("#tensors .bars")
    assert sorted(bars.inner_text().split()) == ["-4", "0", "4"]
    bars.scroll_into_view_if_needed()
    settle(page)
    bars.hover(position={"x": 126, "y": 10})
    assert page.inner_text("#tip") == last

    page.locator("#tensors th button").last.focus()
    page.keyboard.press("Tab")
    assert page.inner_text("#tip") == "w\n0 to 0.25\n6 of 10 values (60%)"
    page.keyboard.press("ArrowRight")
    assert page.inner_text("#tip") == "w\n0.25 to 0.5\n2 of 10 values (20%)"
    page.keyboard.press("Escape")
    assert page.locator("#tip").is_hidden()

    page = visit(tmp_path / "model", **PHONE)
    bars = page.locator("#tensors .bars")
    bars.evaluate("bars => bars.scrollIntoView({inline: 'end', block: 'center'})")
    settle(page)
    bars.tap(position={"x": 126, "y": 10})
    settle(page)
    assert page.locator("#tip").is_visible() and page.inner_text("#tip") == last


def test_the_arrow_keys_walk_a_map(visit, steps):
    page = visit(steps[0])
    page.locator("#dtypes .map").focus()
    for key in "ArrowRight", "ArrowDown", "ArrowDown":
        page.keyboard.press(key)
    settle(page)
    assert page.locator("#tip").is_visible()
    assert page.inner_text("#tip").startswith("mlp.weight\nlayer 1: F32 [8, 9]")


def test_on_a_phone_a_table_shows_that_it_scrolls_and_shows_its_sorted_column(visit, steps):
    assert visit(steps[2], **DESKTOP).locator("#tensors .cue").is_hidden()
    page = visit(steps[2], **PHONE)
    assert page.locator("#tensors .cue").is_visible()
    for column in "max", "L2", "size", "dtype", "std":
        heading = page.locator("#tensors th", has_text=column)
        # Half under the first column, as a swipe may leave it.
        heading.evaluate("th => { th.closest('.scroll').scrollLeft = th.offsetLeft - 120; th.firstChild.click() }")
        own, first = heading.bounding_box(), page.locator("#tensors tbody td").first.bounding_box()
        assert first["x"] + first["width"] <= own["x"] + 1 and own["x"] + own["width"] <= 360, column


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_headings_stay_in_sight(visit, tmp_path, device):
    (tmp_path / "run").mkdir()
    for step in range(60):
        weights = {f"h.{layer}.w": torch.full((2,), 100.0 + step) for layer in range(90)}
        save_file(weights, tmp_path / f"run/step_{step}.safetensors")
    page = visit(tmp_path / "run", **device)
    page.click("#tensors .more")
    for section in "#updates", "#tensors":
        page.locator(f"{section} tbody tr").nth(80).evaluate("row => row.scrollIntoView({block: 'center'})")
        settle(page)
        nav, heading = (page.locator(selector).first.bounding_box() for selector in ("nav", f"{section} thead th"))
        assert heading["y"] == pytest.approx(nav["y"] + nav["height"], abs=3), section


def test_sort(visit, steps):
    page = visit(steps[2])
    # In text, 608 B would come before both 20.0 kB and 1.2 kB.
    assert sort_by(page, "size")[:3] == [HOSTILE, "head.weight", "layers.11.mlp.weight"]
    assert sort_by(page, "max")[0] == "layers.10.mlp.weight"
    assert "layers.10.mlp.weight" not in sort_by(page, "max")
    assert sort_by(page, "min")[0] != "layers.10.mlp.weight" == sort_by(page, "min")[0]
    page.fill("#tensors input", "mlp")
    in_order = [f"layers.{layer}.mlp.weight" for layer in range(LAYERS)]
    assert sort_by(page, "name") == in_order
    assert sort_by(page, "name") == in_order[::-1]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_blown_up_layer_has_the_strongest_colour(visit, steps, scheme):
    page = visit(steps[0].parent, color_scheme=scheme)
    cells = page.locator("#updates td[style]").evaluate_all(
        """cells => cells.map(cell => [
            Number(getComputedStyle(cell).backgroundColor.match(/^oklab\\(([\\d.]+)/)[1]),
            cell.parentElement.cells[0].textContent,
            cell.cellIndex,
        ])"""
    )
    cells.sort(reverse=scheme == "dark")
    assert cells[0][1:] == ["layers.10", 3]
    assert abs(cells[0][0] - cells[1][0]) > 0.25


def test_every_kind_of_page_fits_a_phone(visit, steps):
    cases = [
        steps[:1],
        steps[:2],
        steps,
        [*steps, "--quick"],
        [REPOSITORY / "examples/tiny-llama-zero2"],
        [CORPUS / "gguf/mixtral-q3-k-l"],
        [CORPUS / "gguf/metadata-all-types"],
        [CORPUS / "damaged/nan-and-inf"],
        [CORPUS / "damaged/lfs-pointer"],
    ]
    for args in cases:
        page = visit(*args, viewport={"width": 360, "height": 740}, has_touch=True)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, args


def test_a_long_map_has_a_cue_on_a_phone_and_its_title_is_clear_of_its_labels(visit, tmp_path):
    (tmp_path / "run").mkdir()
    for step in range(100, 160):
        save_file({"h.0.w": torch.full((2,), float(step))}, tmp_path / f"run/step_{step}000.safetensors")
    page = visit(tmp_path / "run", viewport={"width": 1200, "height": 740})
    assert page.locator("#updates .cue").is_hidden()
    gap = page.locator("#updates thead tr").evaluate(
        """row => {
            const title = document.createRange();
            title.selectNodeContents(row.cells[0]);
            return row.querySelector("span").getBoundingClientRect().left - title.getBoundingClientRect().right;
        }"""
    )
    assert gap > 4
    page.set_viewport_size({"width": 360, "height": 740})
    page.locator("#updates .cue").wait_for()


def test_the_table_is_whole_without_scripts(visit, steps):
    assert len(visit(steps[0], java_script_enabled=False).locator("#tensors tbody tr:visible").all()) == 2 + 3 * LAYERS


def test_a_thousand_layers_draw(visit, tmp_path):
    save_file({f"h.{at // 6}.experts.{at % 6}": torch.full((2,), at / 7) for at in range(6000)}, tmp_path / "model")
    page = visit(tmp_path / "model")
    assert page.inner_text("#tensors output") == "20 of 5,000"
    assert page.inner_text("#tensors .omitted").startswith("Left out: 1,000 tensors")


def test_the_policy_would_stop_what_escaping_missed(browser, steps, tmp_path):
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    path = tmp_path / "page.html"
    run("report", steps[0], "-o", path)
    path.write_text(path.read_text().replace("<main>", f"<main>{HOSTILE}<script>document.title='ran'</script>"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with browser.new_page() as page:
            page.goto(f"http://127.0.0.1:{server.server_port}/page.html")
            assert page.locator("img").count() == 1 and page.title().endswith("ckpt report")
            assert page.evaluate("fetch('y').then(() => 'answered', () => 'refused')") == "refused"
        server.shutdown()
    assert asked == ["/page.html"]
