"""The review app as a process, and real browsers."""

import contextlib
import json
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request

from playwright.sync_api import sync_playwright

from tests.support.projects import WEBLY

BROWSERS = ("chromium", "firefox")


@contextlib.contextmanager
def launch_browser(name):
    """Yield a function that opens a tab. An uncaught error in any tab fails the test."""
    with sync_playwright() as playwright:
        if name == "firefox":
            browser = playwright.firefox.launch(channel="moz-firefox", executable_path=shutil.which("firefox-esr"))
        else:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        context = browser.new_context(viewport={"width": 1280, "height": 900})
        page_errors = []

        def open_tab(url):
            page = context.new_page()
            page.on("pageerror", lambda error: page_errors.append(error))
            page.goto(url)
            return page

        yield open_tab
        browser.close()
        assert not page_errors, page_errors


def double_click(locator):
    """Double-click `locator`. Firefox's driver never counts a click as the second, so that event is dispatched."""
    if locator.page.context.browser.browser_type.name == "firefox":
        locator.hover()
        box = locator.bounding_box()
        x, y = round(box["x"] + box["width"] / 2), round(box["y"] + box["height"] / 2)
        locator.page.mouse.click(x, y)
        locator.dispatch_event("click", {"detail": 2, "clientX": x, "clientY": y})
    else:
        locator.dblclick()


class App:
    def __init__(self, job, *arguments, launcher=()):
        command = [*launcher, *WEBLY, "review", str(job), "--no-open", *map(str, arguments or ["--port", 0])]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()
        self.origin, _, self.token = self.url.partition("/?token=")
        self.port = int(self.origin.rpartition(":")[2])

    def send_request(self, path, body=None, headers=None, **query):
        """Return the response's status and body."""
        url = f"{self.origin}{path}?{urllib.parse.urlencode({'token': self.token} | query)}"
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"} | (headers or {}))
        try:
            with urllib.request.urlopen(request) as response:
                return response.status, response.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def __call__(self, name, body=None, **query):
        status, content = self.send_request(f"/api/{name}", body, **query)
        assert status == 200, content
        return json.loads(content)

    def annotate_pair(self, video, concept, verdict):
        return self("annotations", {"id": video, "concept": concept, "verdict": verdict})

    def kill_server(self):
        self.process.kill()
        self.process.wait()
