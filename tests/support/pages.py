"""A data set's pages as text, without a browser."""

import html
import re
from urllib.parse import parse_qsl


def text_in(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.split("<main>")[1].split("</main>")[0])).split())


def links_in(page, view):
    """Each as its query."""
    return [dict(parse_qsl(html.unescape(query))) for query in re.findall(f'href="\\?(view={view}&[^"]*)"', page)]


def tokens_in(page):
    """Each stretch of a row, as its classes and its text."""
    runs = (
        re.findall('<span class="(.*?)">(.*?)</span>', each, re.S) for each in re.findall("<pre>.*?</pre>", page, re.S)
    )
    return [(kind, html.unescape(text)) for each in runs for kind, text in each]
