"""Complete each reference page from the code, and bring the changelog into the site."""

import re
from pathlib import Path

from mkdocs.structure.files import File

from docs.hooks import http_page, limits_page, python_page, shell_page

GENERATORS = {
    "reference/python.md": python_page.generate,
    "reference/shell.md": shell_page.generate,
    "reference/http.md": http_page.generate,
    "reference/limits.md": limits_page.generate,
}
"""What is appended to each page."""
TABLES = {"error codes": http_page.error_codes, "request headers": http_page.request_headers}
"""What takes the place of a comment such as `<!-- table: error codes -->`."""


def on_files(files, config):
    changelog = Path(config.config_file_path).with_name("CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "changelog.md", content=changelog.replace("](docs/", "](")))


def on_page_markdown(markdown, page, **_):
    markdown = re.sub(r"<!-- table: (.+) -->", lambda found: TABLES[found[1]](), markdown)
    if generate := GENERATORS.get(page.file.src_uri):
        return "\n\n".join([markdown, *generate()])
    return markdown
