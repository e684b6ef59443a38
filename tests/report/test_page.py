"""The HTML report, driven in headless Chromium."""

import os
import shutil
from itertools import combinations

import numpy as np
import onnx
import pytest

import anydnn
from anydnn import ops
from tests.support.onnx_helpers import normal, parse

webdriver = pytest.importorskip("selenium.webdriver")
pytestmark = pytest.mark.peers

HOSTILE = "</script><b>"
BOXES = """return [...document.querySelectorAll('.pane')[arguments[0]].querySelectorAll('.face')]
    .map(box => box.getBoundingClientRect().toJSON())"""


@pytest.fixture(scope="module")
def browser():
    programs = shutil.which("chromium"), shutil.which("chromedriver")
    assert all(programs), "this needs Debian's packages chromium and chromium-driver"
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    flags = ["headless", "window-size=1500,1000", "disable-dev-shm-usage"]
    flags += ["disable-background-networking", "disable-component-update"]
    for flag in flags + ["no-sandbox"] * (os.geteuid() == 0):  # As root it has no sandbox.
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


class Page:
    def __init__(self, browser):
        self.browser = browser

    def all(self, selector):
        return self.browser.find_elements("css selector", selector)

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def search(self, words):
        self.one("#search").clear()
        self.one("#search").send_keys(words, webdriver.Keys.ENTER)

    def boxes(self, pane=0):
        return self.browser.execute_script(BOXES, pane)


@pytest.fixture
def show(browser, tmp_path):
    def open_page(topology, title="model", **options):
        network = anydnn.Network(topology, **options)
        network.run({x.name: np.ones(x.shape, x.dtype) for x in network.inputs})
        (tmp_path / "page.html").write_text(anydnn.report.html(network, title), "utf-8")
        browser.get((tmp_path / "page.html").as_uri())
        return Page(browser)

    yield open_page
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_node_leads_to_its_kernel_its_time_and_its_memory(show, device):
    t = anydnn.Topology()
    weights = t.variable("w", np.eye(64, dtype="f"))
    hidden = ops.relu(ops.matmul(t.input("<i>x", (32, 64)), weights, name="dense"), name=HOSTILE)
    t.output("y", ops.softmax(hidden @ weights + hidden, name="<!--"))
    page = show(t, HOSTILE, device=device, profile=True)
    assert page.one("h1").text == HOSTILE
    assert [len(page.boxes(pane)) for pane in (0, 1)] == [6, 5]

    page.all(".pane .box")[2].click()
    details = page.one("#details").text
    assert HOSTILE in details
    assert "chosen" in details
    assert "KERNEL(" in page.one("#details pre").text
    fused = [box.get_attribute("textContent") for box in page.all(".box.kin")]
    assert [text.split(":")[0][:4] for text in fused] == ["matm", "relu", "gemm"]

    page.one("#everything input").click()
    assert len(page.boxes()) == 7
    page.all("#tabs button")[1].click()
    assert (len(page.all("#time circle")), len(page.all("#time tbody tr"))) == (3, 3)
    assert HOSTILE in page.one("#time tr.chosen").get_attribute("textContent")
    page.all("#tabs button")[2].click()
    page.all("#memory .card")[1].find_element("css selector", ".mark").click()
    assert "8 KiB" in page.one("#details").text
    assert page.all("b, i") == []


@pytest.mark.parametrize("operator", ["local.Levitate", "Tanh"])
def test_a_file_is_shown_as_the_terminal_tells_it(operator, show, browser, command, tmp_path):
    layers = "\n".join(
        f"a{n} = MatMul(x{n}, w{n})  b{n} = {operator}(a{n})  x{n + 1} = Add(x{n}, b{n})"
        for n in range(5)
    )
    text = f"g (float[2, 24] x0) => (float[2, 3] scores) {{ {layers} scores = MatMul(x5, head) }}"
    weights = {f"w{n}": normal(24, 24) for n in range(5)}
    proto = parse(text, **weights, head=normal(24, 3), unused=np.arange(9))
    shapes = (onnx.helper.make_tensor_value_info(f"b{n}", 1, (2, 24)) for n in range(5))
    proto.graph.value_info.extend(shapes)
    proto.metadata_props.add(key="author", value=HOSTILE)
    onnx.save(proto, tmp_path / "layers.onnx")
    status, printed, _ = command(f"inspect {tmp_path / 'layers.onnx'} --html {tmp_path / 'a.html'}")
    assert status == 0 and str(tmp_path) not in (tmp_path / "a.html").read_text()
    browser.get((tmp_path / "a.html").as_uri())
    page, is_refused = Page(browser), operator != "Tanh"
    totals = page.one("#totals").text
    assert "16 nodes" in printed and "nodes\n16" in totals
    assert "11.6 KiB" in printed and "weights\n11.6 KiB" in totals
    overview = page.one("#details").text
    assert all(x in overview for x in ("ai.onnx 21", HOSTILE, "scores\n2 × 3", "24 × 24"))  # noqa: RUF001
    assert len(page.all(".box.unsupported")) == 2 * is_refused  # The first layer's, and the fold.
    assert len(page.boxes()) == 7
    page.one(".fold").click()
    assert len(page.boxes()) == 18 and len(page.all(".box.unsupported")) == 5 * is_refused
    assert "WEIGHTS" in page.one("#details").text and "w1" in page.one("#details").text
    assert page.all("b") == []


def test_two_thousand_nodes_can_be_searched_zoomed_and_dragged(show):
    t = anydnn.Topology()
    x = mask = t.input("x", (2, 2))
    for layer in range(400):
        x = ops.add(x, ops.tanh(x) * ops.sigmoid(x + mask), name=f"layer {layer} end")
    t.output("y", x)
    page = show(t, device="reference")
    assert [x.get_attribute("textContent")[:15] for x in page.all(".fold")] == ["399 more layers"]
    assert len(page.boxes()) == 7
    page.one("#folding input").click()
    boxes = page.boxes()
    assert len(boxes) == 2001
    for a, b in combinations(boxes, 2):
        assert a["top"] != b["top"] or a["right"] < b["left"] or b["right"] < a["left"]

    page.one("#folding input").click()
    page.search("layer 377 ")
    assert page.one("#matches").text == "1 of 1"
    assert "layer 377 end" in page.one("#details").text
    chosen, canvas = page.one(".box.chosen"), page.one(".pane > svg")
    before = chosen.rect
    assert 0 < before["y"] < 800
    webdriver.ActionChains(page.browser).drag_and_drop_by_offset(chosen, 30, 50).perform()
    assert chosen.rect["y"] == pytest.approx(before["y"] + 50, abs=1)
    page.one("[aria-label='Zoom in']").click()
    assert chosen.rect["width"] == pytest.approx(1.4 * before["width"], rel=0.05)
    page.one("[aria-label='Fit the whole graph']").click()
    top, height = canvas.rect["y"], canvas.rect["height"]
    assert all(top <= box["top"] <= top + height for box in page.boxes())
