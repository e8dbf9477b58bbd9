"""The explorer: the page at `/`, which reads the store through `/v1`."""

from pathlib import Path

from manifold.api.middleware.pages import WebPage

PAGE = WebPage(
    Path(__file__).parent,
    path="/",
    prefix="/explorer",
    policy=(
        "font-src 'self'",
        "img-src 'self'",
        # Plot writes a <style> into each figure, and a report's frame inherits this policy.
        "style-src 'self' 'unsafe-inline'",
        # The browser then refuses innerHTML and the like.
        "require-trusted-types-for 'script'",
        "trusted-types report",
    ),
)
