import pytest

from tests.support import browsers


@pytest.fixture(params=browsers.BROWSERS)
def open_tab(request):
    with browsers.launch_browser(request.param) as open_tab:
        yield open_tab


@pytest.fixture
def start_app():
    """Yield a function that starts `webly review`."""
    apps = []

    def start_app(job, *arguments, **options):
        apps.append(browsers.App(job, *arguments, **options))
        return apps[-1]

    yield start_app
    for app in apps:
        app.kill_server()
