"""The page in a real browser: Chromium, found on the PATH."""

import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import photo_of, teaching
from support import labelled, quick_learner, write_photos

import sril
from sril.data.uploads import uploaded_photos
from sril.learner import folder

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
MARKUP = "<img src=x onerror=alert(1)> & #?/%"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on the PATH")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def model(tmp_path):
    return tmp_path / "model"


@pytest.fixture
def taught(model, pets):
    """With one cat among the dogs."""
    (pets / "dog" / "stray.png").write_bytes(photo_of("cat", 3))
    learner = quick_learner()
    learner.learn(pets)
    learner.save(model)


@pytest.fixture
def visit(browser, model):
    """Opens the page. A script's error, a broken policy or a request to elsewhere fails a test."""
    faults = []
    with ExitStack() as stack:

        def start(place="", width=1200, **options):
            address = str(stack.enter_context(teaching(model, **options)).base_url)
            context = stack.enter_context(
                browser.new_context(base_url=address, viewport={"width": width, "height": 800})
            )
            context.on("weberror", lambda event: faults.append(event.error))
            context.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
            context.on("request", lambda sent: address in sent.url or faults.append(sent.url))
            page = context.new_page()
            page.goto(f"/{place}")
            return page

        yield start
    assert not faults


def choose(area, *photos):
    files = [
        {"name": f"{i}.png", "mimeType": "image/png", "buffer": p} for i, p in enumerate(photos)
    ]
    area.locator("input[type=file]").set_input_files(files)


def click(area, name):
    area.get_by_role("button", name=name, exact=True).click()


def sizes(model):
    return sril.load(model).info()["photos_per_class"]


def test_from_an_empty_model_to_a_prediction_and_back(visit, model, tmp_path):
    page = visit()
    page.get_by_label("Class name").fill(MARKUP)
    choose(page, *(photo_of("cat", number) for number in range(6)), b"not a photo")
    expect(page.get_by_role("alert")).to_contain_text("6.png: the image is damaged")
    click(page, "Teach 6 photos")
    expect(page.locator(".verdict")).to_contain_text("Learned 6 photos")

    # Folders, dropped as a file manager drops them.
    write_photos(tmp_path / "more", {"dog": 6, "bird": 6})
    box, devtools = page.locator(".dropzone").bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [os.fspath(tmp_path / "more")], "dragOperationsMask": 1}
    for step in ("dragEnter", "dragOver", "drop"):
        place = {"x": box["x"] + 20, "y": box["y"] + 20}
        devtools.send("Input.dispatchDragEvent", {"type": step, "data": data, **place})
    with folder.locked(model):
        click(page, "Teach 12 photos")
        expect(page.get_by_role("progressbar", name="Waiting for a command")).to_be_visible()
        page.get_by_role("link", name="Try").click()
        choose(page, photo_of("cat", 8))
        expect(page.locator(".answer")).to_contain_text(MARKUP)
    expect(page.locator(".verdict")).to_contain_text("Old classes")
    assert sizes(model) == {MARKUP: 6, "bird": 6, "dog": 6} and len(uploaded_photos(model)) == 18
    expect(page.locator("footer")).to_contain_text(str(model / "sril-uploads"))
    click(page, "Why?")
    expect(page.locator(".similar img")).to_have_count(3)

    click(page, "Undo")
    expect(page.locator("#waiting")).to_have_text("12")
    assert sizes(model) == {MARKUP: 6}


def test_the_queue_is_worked_from_the_keyboard(visit, model, taught):
    page = visit("#review")
    expect(page.locator(".reviewed")).to_contain_text("Taught as dog. Is it cat?")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That is the end of the queue")).to_be_visible()
    choose(page, photo_of("bird"), photo_of("fish"))
    expect(page.locator(".reviewed")).to_be_visible()
    page.keyboard.press("n")
    page.keyboard.type("a box\n")
    page.reload()
    expect(page.get_by_role("button", name="Apply 2 answers")).to_be_visible()
    page.keyboard.press("x")
    expect(page.get_by_role("button", name="Apply 3 answers")).to_be_visible()
    page.keyboard.press("a")
    expect(page.get_by_text("Nothing to review")).to_be_visible()
    assert sizes(model) == {"cat": 13, "dog": 12, "a box": 1} and len(uploaded_photos(model)) == 1


def test_classes_are_renamed_split_merged_and_forgotten_on_a_phone(visit, model, taught):
    page, long_name = visit("#classes", width=360), MARKUP + "w" * 80
    dialog = page.get_by_role("dialog")

    def answer(verb, text):
        click(page, verb)
        dialog.locator("input").fill(text)
        click(dialog, verb)

    def fits():
        return page.evaluate("document.documentElement.scrollWidth") == 360

    expect(page.locator(".row").first).to_contain_text("13 photos · taken for cat")
    page.get_by_role("heading", name="dog").get_by_role("link").click()
    answer("Rename", "cat")
    expect(dialog.get_by_role("alert")).to_contain_text("already a class 'cat'")
    click(dialog, "Cancel")
    answer("Rename", long_name)
    expect(page.get_by_role("heading", level=1)).to_have_text(long_name)
    assert fits()
    click(page, "Photo 1")
    answer("Move", "puppy")
    expect(dialog).to_be_hidden()
    assert sizes(model) == {"cat": 12, long_name: 12, "puppy": 1}
    for section in ("Try", "Teach", "Review", "Classes"):
        page.get_by_role("navigation").get_by_role("link", name=section).click()
        expect(page.get_by_role("heading", level=1)).to_contain_text(section)
        assert fits()
    page.get_by_role("heading", name="puppy").get_by_role("link").click()
    answer("Merge", "Cat")
    expect(page.get_by_role("heading", level=1)).to_have_text("cat")
    click(page, "Forget class")
    expect(dialog).to_contain_text("Forget cat and its 13 photos?")
    click(dialog, "Forget for good")
    expect(page.locator(".row")).to_have_count(1)
    assert sizes(model) == {long_name: 12}


def test_a_token_is_asked_for_and_the_page_follows_commands_and_failures(visit, model, taught):
    page = visit("#classes", token="s3cret")
    page.get_by_label("Token").fill("wrong")
    click(page, "Unlock")
    expect(page.get_by_role("alert")).to_contain_text("That is not the token")
    page.get_by_label("Token").fill("s3cret")
    click(page, "Unlock")
    expect(page.locator(".row img")).to_have_count(2)
    learner = sril.load(model)
    learner.learn(*labelled({"bird": 3}))
    learner.save(model)
    expect(page.locator(".row")).to_have_count(3)
    (model / "model.json").write_text("{")
    expect(page.get_by_role("alert")).to_contain_text("The last good model is in use")
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")


def test_the_openapi_page_needs_no_network(visit, taught):
    page = visit("docs")
    expect(page.get_by_text("/predict", exact=True)).to_be_visible()


def test_the_api_page_tries_a_route_with_a_token_and_no_network(taught, visit):
    page = visit("docs", token="s3cret")
    click(page, "Authorize")
    page.locator(".auth-container input").fill("s3cret")
    click(page, "Apply credentials")
    click(page, "Close")
    page.get_by_role("link", name="/health").click()
    click(page, "Execute")
    expect(page.locator(".live-responses-table")).to_contain_text('"status": "ok"')
