"""YAML as a config means it: scalars stay text, no key is set twice, and its size is bounded."""

import re
from itertools import chain
from math import inf
from typing import Any

import yaml

from crossfuse.pipeline.system import limits


class TextLoader(yaml.SafeLoader):
    """Leaves every scalar but null as text, for the config's types to interpret.

    YAML's own guesses would turn a column called `no` into False and a class `007` into 7.
    """

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def __init__(self, text: bytes | str) -> None:
        if len(text) > limits.CONFIG_BYTES:
            raise yaml.YAMLError(f"it is over the limit of {limits.CONFIG_BYTES >> 20} MB")
        super().__init__(text)
        self._depth = 0
        # The values under each node, with an alias counted as often as it is used.
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, self._depth = self.peek_event().start_mark, self._depth + 1
        if self._depth > limits.NESTING:
            raise yaml.MarkedYAMLError(None, None, f"nested over {limits.NESTING} deep", mark)
        is_alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if not is_alias:
            inner = node.value if isinstance(node, yaml.CollectionNode) else []
            inner = chain(*inner) if isinstance(node, yaml.MappingNode) else inner
            self._sizes[id(node)] = 1 + sum(self._sizes[id(each)] for each in inner)
        # An alias that has no size yet is inside its own anchor.
        if self._sizes.get(id(node), inf) > limits.CONFIG_VALUES:
            problem = f"over {limits.CONFIG_VALUES:,} values, with its aliases expanded"
            raise yaml.MarkedYAMLError(None, None, problem, mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is set twice"
                raise yaml.MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile(r"^(~|null|)$"), None)
TextLoader.add_implicit_resolver("tag:yaml.org,2002:merge", re.compile(r"^<<$"), None)


def yaml_problem(error: yaml.YAMLError) -> str:
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}: {error.problem}."
    fix = " Save it as UTF-8 text." if isinstance(error, yaml.reader.ReaderError) else ""
    return f"{str(error).splitlines()[0]}.{fix}"
