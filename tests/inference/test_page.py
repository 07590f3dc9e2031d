"""The server's page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import vlp_jax
from tests.published import jpeg
from vlp_jax.inference.server.access import Access

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")
DROP = """(bytes) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.jpg"));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture(scope="module")
def address(serving, collection):
    with serving(collection / "index") as address:
        yield address


@pytest.fixture
def page(browser):
    """Afterwards, it has asked no other host, opened no alert and raised no error."""
    with browser.new_context(viewport={"width": 1200, "height": 700}) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog))
        page.on("request", lambda request: "http://127.0.0.1:" in request.url or faults.append(request))
        yield page
        assert not faults


def names(page):
    return page.locator("#grid .name")


def test_a_search_by_keyboard_alone(page, address, collection):
    index = vlp_jax.load(collection / "index")
    expected = [hit.image for hit in index.search("a red dog", 40)]
    page.goto(address)
    expect(page.get_by_role("status")).to_contain_text("99 pictures")
    page.keyboard.type("a red dog\n")
    expect(names(page)).to_have_text(expected)
    expect(page.locator("#grid img").first).to_have_js_property("complete", True)
    assert page.locator("#grid img").first.evaluate("image => image.naturalWidth") > 0

    for key in ("ArrowDown", "ArrowRight", "Enter", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#title")).to_have_text(expected[2])
    page.keyboard.press("Escape")
    expect(page.locator(".open").nth(2)).to_be_focused()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(names(page)).to_have_text([hit.image for hit in index.search_like(expected[2], 40)])
    page.go_back()
    expect(names(page)).to_have_text(expected)
    page.keyboard.press("/")
    expect(page.get_by_role("searchbox")).to_be_focused()


def test_scrolling_loads_all_results_once(page, address):
    page.goto(f"{address}/?q=a+cat")
    for count in (40, 80):
        expect(names(page)).to_have_count(count)
        page.evaluate("scrollTo(0, document.body.scrollHeight)")
    expect(names(page)).to_have_count(99)
    assert len(set(names(page).all_text_contents())) == 99
    expect(page.locator("#more")).to_be_hidden()


def test_a_picture_is_dropped_or_chosen(page, address, collection):
    page.goto(address)
    expect(names(page).first).to_have_text("0.jpg")
    page.evaluate(DROP, list(jpeg(42)))
    expect(names(page).first).to_have_text("42.jpg")
    with page.expect_file_chooser() as chooser:
        page.get_by_text("Use a picture").click()
    chooser.value.set_files(collection / "photos" / "17.jpg")
    expect(names(page).first).to_have_text("17.jpg")
    page.evaluate(DROP, list(b"some notes"))
    expect(page.get_by_role("alert")).to_contain_text("not a picture")


def test_a_clip_plays_from_its_moment(page, address):
    hits = page.request.get(f"{address}/api/images?top=100").json()
    page.goto(f"{address}/?like={next(hit['id'] for hit in hits if hit['start'] == 16)}")
    expect(page.locator(".time").first).to_have_text("▶ 0:16")
    page.locator(".open").first.click()
    playing = "video => new Promise(done => video.ontimeupdate = () => video.paused || done(video.played.start(0)))"
    expect(page.locator("video")).to_have_js_property("readyState", 4)
    assert page.locator("video").evaluate(playing) == pytest.approx(16, abs=0.1)
    page.get_by_text("Close").click()
    expect(page.locator("video")).to_have_count(0)


def test_names_and_queries_stay_text(page, address):
    markup = "<img src=x onerror=alert(1)>"
    page.goto(address)
    page.get_by_role("searchbox").fill(markup)
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text(markup)
    page.evaluate(DROP, list(jpeg(95)))
    expect(names(page).first).to_have_text(f"{markup}.jpg")
    page.locator(".open").first.click()
    expect(page.locator("#title")).to_have_text(f"{markup}.jpg")
    assert page.locator("img[src=x]").count() == 0


def test_it_fits_a_phone(page, address):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{address}/?q={'long' * 100}")
    first, second = (page.locator(".open").nth(number).bounding_box() for number in (0, 1))
    assert first["y"] == second["y"]
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.locator(".open").first.click()
    for button in page.locator("#viewer button").all():
        expect(button).to_be_in_viewport(ratio=1)


def test_faults_are_explained(page, address):
    page.goto(f"{address}/?like=0000000000000000")
    expect(page.get_by_role("alert")).to_contain_text("no image with that id")
    page.route("**/api/search*", lambda route: route.abort())
    page.route("**/thumbnail", lambda route: route.fulfill(status=404))
    page.keyboard.type("a dog\n")
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    page.unroute("**/api/search*")
    page.get_by_text("Try again").click()
    expect(names(page)).to_have_count(40)
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(page.locator(".open").first).to_have_class("open absent")
    page.route("**/api/images?*", lambda route: route.fulfill(json=[]))
    page.goto(address)
    expect(page.get_by_role("status")).to_contain_text("nothing to show")


def test_the_page_asks_for_the_token(page, serving, collection):
    with serving(collection / "index", Access("127.0.0.1", token="a-token-for-this-test")) as address:
        page.goto(f"{address}/?q=a+dog")
        expect(page.get_by_label("This server needs its token.")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("not this server's token")
        page.locator("#token").fill("a-token-for-this-test")
        page.keyboard.press("Enter")
        expect(names(page)).to_have_count(40)
        expect(page.locator("#grid img").first).to_have_js_property("naturalWidth", 480)
