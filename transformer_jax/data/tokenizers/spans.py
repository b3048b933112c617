"""Spans that a translation must keep as they are: variables, tags, URLs and addresses.

The model reads a placeholder in place of each. `restore` puts every span back exactly once,
whatever the model has written.
"""

import collections
import enum
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

from transformer_jax.data.tokenizers.scripts import FULL_WIDTH

PLACEHOLDERS = "".join(map(chr, range(0xE000, 0xE008)))
"""Private-use characters. A sentence with more spans than this uses them again, in turn."""


class Kind(enum.StrEnum):
    """Its value is the character that marks such a span while a text is cut into sentences."""

    WORD = "\ue008"
    OPENING = "\ue009"
    CLOSING = "\ue00a"
    BLOCK = "\ue00b"
    """A tag that parts sentences, as a line break does."""


MARK, PLACEHOLDER = regex.compile(f"[{''.join(Kind)}]"), regex.compile(f"[{PLACEHOLDERS}]")
_ATTRIBUTES = r"(?:\s[^<>]{0,2000})?"
_BLOCKS = "p|div|br|hr|h[1-6]|[uod]l|li|d[td]|table|t[rdh]|title|body|html|section|blockquote"
_IN_URL = rf"""(?!{FULL_WIDTH})[^\s<>"()\[\]`]"""
_PRINTF = r"[-+0#]?\d{0,3}(?:\.\d{1,3})?l{0,2}[sdifux@](?![a-z]{3})"
SPAN = regex.compile(
    rf"(?P<BLOCK></?(?i:{_BLOCKS}){_ATTRIBUTES}/?>)"
    rf"|(?P<CLOSING></[\w:.-]++>|\]\([^()\s]{{0,2000}}\))"
    rf"|(?P<OPENING><(?:[A-Za-z][\w:.-]*+|\d++){_ATTRIBUTES}(?<!/)>|\[(?=[^\[\]\n]{{1,200}}\]\())"
    rf"|(?P<WORD><[\w:.-]++{_ATTRIBUTES}/>|<!--[^<>]{{0,2000}}-->|`[^`\n]{{1,200}}`"
    rf"|(?:(?:https?|ftp)://|www\.)(?:{_IN_URL}|\((?:{_IN_URL})*+\))+(?<![.,;:!?'’”])"
    r"|(?a:(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)+)"
    r"|\{\{[^{}\n]{0,200}\}\}|\{%[^{}\n]{0,200}%\}|[$%#]?\{[^{}\s]{0,100}\}|(?a:\$[A-Za-z_]\w++)"
    rf"|(?<!\d)%(?:\d\$|\(\w++\))?{_PRINTF}|[\ue000-\ue00b])"
)
_BY_ORDER = regex.compile(rf"%{_PRINTF}|\{{(:[^{{}}]*)?\}}")
"""A variable without a name or a number, which gets its value by its position."""
_UNSPACED = regex.compile(FULL_WIDTH)


class Span(NamedTuple):
    text: str
    """What the translation gets."""
    kind: Kind
    left: str = ""
    right: str = ""
    """The source's character on each side."""

    @classmethod
    def at(cls, match: regex.Match[str], text: str, kind: Kind = Kind.WORD) -> "Span":
        source, (start, end) = match.string, match.span()
        return cls(text, kind, source[start - 1 : start], source[end : end + 1])


def marked(text: str) -> tuple[str, list[Span]]:
    """The text with each span's mark in its place, and the spans."""
    found = []

    def mark(match: regex.Match[str]) -> str:
        found.append(Span.at(match, match[0], Kind[match.lastgroup]))
        return found[-1].kind

    return SPAN.sub(mark, text), found


def numbered(text: str) -> str:
    """A sentence as the model reads it, with a placeholder for each mark."""
    numbers = iter(range(len(text)))
    return spaced(MARK.sub(lambda _: _placeholder(next(numbers)), text))


def concealed(translation: str, spans: Sequence[Span]) -> str:
    """A given translation as the model would write it, with its source's placeholders."""
    for index in sorted(range(len(spans)), key=lambda index: -len(spans[index].text)):
        translation = translation.replace(spans[index].text, _placeholder(index), 1)
    return spaced(translation)


def concealed_pair(source: str, target: str) -> tuple[str, str]:
    """A training pair with placeholders, if its two sides have the same spans."""
    text, spans = marked(source)
    if not spans or sorted(x.text for x in spans) != sorted(x.text for x in marked(target)[1]):
        return source, target
    return numbered(text), concealed(target, spans)


def _placeholder(index: int) -> str:
    return PLACEHOLDERS[index % len(PLACEHOLDERS)]


def spaced(text: str) -> str:
    """A placeholder stands apart like a word, so that the words beside it keep their tokens."""
    pattern = PLACEHOLDER.pattern
    return regex.sub(rf"(?<=\S)(?={pattern})|(?<={pattern})(?=\w)", " ", text)


def restore(output: str, source: str, spans: Sequence[Span]) -> str:
    """The model's output for a `numbered` source, with the spans in place of the placeholders."""
    waiting = collections.defaultdict(collections.deque)  # type: ignore[var-annotated]
    for index in range(len(spans)):
        waiting[_placeholder(index)].append(index)
    order: list[int] = []

    def first_use(match: regex.Match[str]) -> str:
        if not waiting[match[1]]:
            return ""
        order.append(waiting[match[1]].popleft())
        return str(match[0])

    output = regex.sub(rf" ?({PLACEHOLDER.pattern})", first_use, output)
    starts = [match.start() for match in PLACEHOLDER.finditer(source)]
    for index in sorted(index for unused in waiting.values() for index in unused):
        at = word_boundary(output, starts[index] / len(source))
        order.insert(len(PLACEHOLDER.findall(output, 0, at)), index)
        output = output[:at] + PLACEHOLDERS[0] + output[at:]
    return _filled(PLACEHOLDER.split(output), [spans[i] for i in _in_valid_order(order, spans)])


def word_boundary(text: str, share: float) -> int:
    """The end of the word that is nearest to a share of the text's length, or else 0."""
    ends = (match.end() for match in regex.finditer(rf"\w(?!\w)|{FULL_WIDTH}", text))
    return min([0, *ends], key=lambda end: abs(end - share * len(text)))


def _in_valid_order(order: list[int], spans: Sequence[Span]) -> list[int]:
    """Nameless variables keep the source's order. So do tags, unless they still nest."""
    groups = [[i for i in order if _BY_ORDER.fullmatch(spans[i].text)]]
    tags = [i for i in order if spans[i].kind != Kind.WORD]
    if _pairs(tags, spans) != _pairs(sorted(tags), spans):
        groups.append(tags)
    moved = {old: new for group in groups for old, new in zip(group, sorted(group), strict=True)}
    return [moved.get(index, index) for index in order]


def _pairs(tags: Iterable[int], spans: Sequence[Span]) -> set[tuple[int | None, int]]:
    """Each closing tag, after the opening tag that it closes."""
    opened, pairs = [], set()
    for index in tags:
        if spans[index].kind == Kind.OPENING:
            opened.append(index)
        elif spans[index].kind == Kind.CLOSING:
            pairs.add((opened.pop() if opened else None, index))
    return pairs


def _filled(texts: list[str], spans: Sequence[Span]) -> str:
    """The texts with a span between each two, and a space wherever one belongs."""
    for index, span in enumerate(spans):
        before, after = texts[index], texts[index + 1]
        if _touches(span.left, before.rstrip()[-1:], span.kind == Kind.CLOSING):
            before = before.rstrip(" ")
        elif before[-1:].isalnum() or (index and not before and spans[index - 1].right.isspace()):
            before += " "
        if _touches(span.right, after.lstrip()[:1], span.kind == Kind.OPENING):
            after = after.lstrip(" ")
        elif after[:1].isalnum():
            after = " " + after
        texts[index : index + 2] = before, after
    return "".join(text + span.text for text, span in zip(texts, spans, strict=False)) + texts[-1]


def _touches(in_source: str, in_output: str, is_inside_tags: bool) -> bool:
    """Whether a span touches its neighbouring character, given the one that it had."""
    if _UNSPACED.match(in_output):
        return True
    return bool(in_source.strip()) and (is_inside_tags or in_output in (in_source, ""))
