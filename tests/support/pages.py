"""A data set's pages as text, without a browser, and what its commands print."""

import html
import re
from urllib.parse import parse_qsl

from typer.testing import CliRunner

from tracemill.cli import app
from tracemill.web.data_set_pages import DataSetPages


def printed(*arguments):
    """The output of a command that only reads. It runs in this process, since a new one takes a second to start."""
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def page(storage, **query):
    response = DataSetPages(storage).respond({name: str(value) for name, value in query.items()})
    assert response.status == 200, text_in(response.html)
    return response.html


def refused(storage, status, **query):
    """An error page. Each has a way back."""
    response = DataSetPages(storage).respond({name: str(value) for name, value in query.items()})
    assert response.status == status and links_in(response.html, "versions"), text_in(response.html)
    return response.html


def link_named(page, text):
    """The query of the first link with this text."""
    links = re.findall(r'<a [^>]*href="\?([^"]*)"[^>]*>(.*?)</a>', page, re.S)
    return next(dict(parse_qsl(html.unescape(query))) for query, own in links if own.strip() == text)


def listed(storage, **query):
    """The links of all matching rows, by turning the pages."""
    found = []
    number = 1
    while True:
        shown = page(storage, **query | {"view": "rows", "page": number})
        if "<body data-live" in shown:  # the search goes on
            continue
        found += links_in(shown, "row")
        if ">Next</a>" not in shown:
            return found
        number += 1
        query = next(link for link in links_in(shown, "rows") if link.get("page") == str(number))


def text_in(page):
    main = page.split("<main>")[1].split("</main>")[0]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", main)).split())


def links_in(page, view):
    """The page's links to pages of that view, each as its query."""
    queries = [dict(parse_qsl(html.unescape(query))) for query in re.findall(r'href="\?([^"]*)"', page)]
    return [query for query in queries if query.get("view") == view]


def tokens_in(page):
    """Each stretch of a row, as its classes and its text."""
    stretches = []
    for block in re.findall("<pre>.*?</pre>", page, re.S):
        for classes, text in re.findall('<span class="(.*?)">(.*?)</span>', block, re.S):
            stretches.append((classes, html.unescape(text)))
    return stretches
