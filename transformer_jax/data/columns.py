"""Which columns of a table hold what a task needs."""

import re
import unicodedata
from collections.abc import Sequence

from transformer_jax.errors import UserError

OTHER_NAMES = {
    ("messages",): ["conversations"],
    ("text",): ["sentence", "content"],
    ("source", "target"): [
        *("src tgt", "input output", "input target", "instruction output", "question answer"),
        *("instruction response", "prompt answer", "prompt completion", "prompt response"),
        *("article summary", "article highlights", "document summary", "text summary"),
    ],
    ("text", "label"): ["sentence label", "review label", "text sentiment", "review sentiment"],
    ("file", "label"): ["image label", "path label", "file_name label"],
    ("file", "text"): [
        *("audio text", "path text", "path sentence", "file_name text", "file_name transcription"),
        *("file transcript", "audio transcript"),
    ],
    ("sequence", "labels"): ["input dssp3", "sequence label"],
    ("user", "item", "time"): [
        *("user item timestamp", "user item date", "user_id item_id timestamp"),
        *("user_id item_id time", "user_id item_id date", "user_id movie_id timestamp"),
    ],
    ("sentence1", "sentence2", "label"): [
        *(
            "sentence1 sentence2 gold_label",
            "sentence1 sentence2 score",
            "premise hypothesis label",
        ),
        *("question sentence label", "question1 question2 label", "text1 text2 label"),
        "question1 question2 is_duplicate",
    ],
}
"""Headers that need no `data.columns`, beside the usual names themselves."""


def key(title: str) -> str:
    """The same for `User ID`, `user_id` and `userId`."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", title).casefold())


def has_all(header: Sequence[str], names: Sequence[str]) -> bool:
    return set(map(key, names)) <= set(map(key, header))


def known_columns(header: Sequence[str], usual: Sequence[str]) -> list[str] | None:
    options = [list(usual), *(names.split() for names in OTHER_NAMES.get(tuple(usual), []))]
    return next((names for names in options if has_all(header, names)), None)


def parse_columns(setting: str | None, usual: Sequence[str]) -> list[str] | None:
    if setting is None:
        return None
    columns = [column.strip() for column in setting.split(",")]
    if len(columns) != len(usual):
        raise UserError(
            f"data.columns={setting} names {len(columns)} column(s), and this task needs "
            f"{len(usual)}: {' and '.join(usual)}."
        )
    return columns


def indices_of(
    name: str, header: list[str] | None, columns: list[str] | None, usual: Sequence[str]
) -> list[int]:
    titles = [key(title) for title in header or []]
    if columns is None:
        columns = known_columns(titles, usual) or list(map(str, range(len(usual))))
    for column in columns:
        known = int(column) < len(titles) if column.isdecimal() else key(column) in titles
        if header is not None and not known:
            raise UserError(
                f"{name} has no column {column!r}: its header is {header}. "
                f"Choose the {' and '.join(usual)} with data.columns."
            )
    return [int(c) if c.isdecimal() else titles.index(key(c)) for c in columns]


def unclear(name: str, reason: str, usual: Sequence[str]) -> UserError:
    return UserError(
        f"It is not clear where {name} has its {' and '.join(usual)}: {reason}. "
        "Choose with data.columns, by name or 0-based number."
    )
