"""The words of a Markdown document, without its marks, addresses and metadata."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin
from mdit_py_plugins.tasklists import tasklists_plugin

from omnihal.runtime.errors import InvalidRequest

SUFFIXES = (".md", ".markdown")
_FRONT_MATTER = re.compile(r"---+\s+(#.*\s+)?[\w-]+:\s")
"""It starts with a key. Otherwise the dashes are a rule, and what lies before the next is the text."""


def prose(document: str) -> str:
    """Each heading, item, row of a table and block of code is a paragraph. Footnotes come last."""
    parser = MarkdownIt().enable(["table", "strikethrough"])
    parser.use(footnote_plugin).use(tasklists_plugin)
    if _FRONT_MATTER.match(document := document.lstrip("\ufeff")):
        parser.use(front_matter_plugin)
    tokens = parser.parse(document)
    for token in tokens:  # The parser drops all that follows its deepest level.
        if max(each.level for each in (token, *(token.children or ()))) >= parser.options.maxNesting - 1:
            line = f" at line {token.map[0] + 1}" if token.map else ""
            raise InvalidRequest(f"the Markdown is nested too deeply{line}; flatten it, or save it as .txt")
    return "\n\n".join(_paragraphs(SyntaxTreeNode(tokens)))


def _paragraphs(node: SyntaxTreeNode) -> Iterator[str]:
    if node.type == "inline":
        yield _words(node)
    elif node.type in ("fence", "code_block"):
        yield node.content
    elif node.type == "html_block":
        yield _HtmlWords(node.content).text
    elif node.type == "tr":
        yield ", ".join(filter(None, map(_words, node.children)))
    elif node.type == "ordered_list":
        for number, item in enumerate(node.children, int(node.attrs.get("start", 1))):
            yield f"{number}. " + "\n\n".join(_paragraphs(item))
    else:
        for child in node.children:
            yield from _paragraphs(child)


def _words(node: SyntaxTreeNode) -> str:
    if node.type in ("text", "code_inline"):
        return node.content
    if node.type in ("softbreak", "hardbreak"):
        return "\n"
    if node.type == "html_inline":
        return _HtmlWords(node.content).text
    return "".join(map(_words, node.children))


class _HtmlWords(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.text = ""
        self.feed(html)
        self.close()

    def handle_starttag(self, tag: str, attrs: object) -> None:
        if tag in ("br", "p", "div", "li", "td", "th"):
            self.text += " "

    def handle_data(self, data: str) -> None:
        if self.cdata_elem not in ("script", "style"):  # type: ignore[attr-defined]
            self.text += data
