"""Reads a config's YAML, within limits that keep a damaged file from taking the machine."""

from typing import Any

import yaml

from transformer_jax.errors import UserError

MOST_BYTES = 100_000
MOST_ALIASES = 10
"""Each can double the size of what is read."""


class _Loader(yaml.SafeLoader):
    aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, mark = self.check_event(yaml.AliasEvent), self.peek_event().start_mark
        node: Any = super().compose_node(parent, index)
        self.aliases += is_alias
        if is_alias and (self.aliases > MOST_ALIASES or node.end_mark is None):
            problem = f"over {MOST_ALIASES} aliases, or one inside its own anchor"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        """PyYAML would keep the last of two equal keys, and drop the other in silence."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value} is there twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


def read_yaml(content: bytes | str, name: str) -> Any:
    if len(content) > MOST_BYTES:
        raise UserError(
            f"{name} has over {MOST_BYTES:,} bytes, so it is no config. Data goes in data.train."
        )
    try:
        return yaml.load(content, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        cause = " ".join(str(getattr(error, "problem", error)).split())
        raise UserError(f"{where}: not valid YAML ({cause}). Mend it there.") from None
