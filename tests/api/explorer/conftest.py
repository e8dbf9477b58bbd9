import pytest

from tests.api.explorer.browser import Tab


@pytest.fixture
def tab(site):
    """A new tab on the test module's own `site`. Any fault on its pages fails the test."""
    tab = Tab(site.browser)
    tab.open = lambda address: tab.visit(f"{site.url}/#/{address}")
    yield tab
    tab.page.close()
    assert tab.faults == []
