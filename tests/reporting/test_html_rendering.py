"""Recognizing automed's own pages, which may be replaced without `--overwrite`."""

from automed.reporting.html_rendering import is_rendered_page, render_page

# The head of a report from a release that wrote no checksum.
LEGACY_HEAD = """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; \
img-src data:; style-src 'unsafe-inline'">
<title>automed: run</title>
"""


def test_page_is_recognized_until_edited(tmp_path):
    page, html = tmp_path / "page.html", render_page("reporting/base.html")
    page.write_text(html)
    assert is_rendered_page(page, title_prefix="")
    page.write_text(html.replace("<body>", "<body>An edit"))
    assert not is_rendered_page(page, title_prefix="")


def test_page_without_checksum_is_recognized_by_title(tmp_path):
    page = tmp_path / "page.html"
    page.write_text(LEGACY_HEAD)
    assert is_rendered_page(page, "automed: ")
    assert not is_rendered_page(page, "automed inspect: ")
