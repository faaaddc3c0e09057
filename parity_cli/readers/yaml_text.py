"""YAML 1.2, with every tag left inert: nothing is imported, built or called."""

import re
import warnings
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from parity_cli.model.errors import EvidenceError
from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.damage import MEND, two_values

_CORE = "tag:yaml.org,2002:"
_BUILT_SCALARS = {_CORE + kind for kind in ("null", "bool", "int", "float")}
_PLAIN = {_CORE + kind for kind in ("str", "seq", "map", "timestamp", "value", "python/tuple")}
TAG_KEY = "!tag"


def parse_yaml(text: str, file: Location) -> Any:
    yaml = YAML(typ="safe", pure=True)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            values = _Values(yaml, file)
            documents = [values.of(node, 0) for node in yaml.compose_all(text)]
    except (YAMLError, ValueError, LookupError, AssertionError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or re.sub(r"\s+", " ", str(error))
        line = None if mark is None else mark.line + 1
        raise EvidenceError(file, f"not valid YAML: {problem}", MEND, line=line) from error
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise EvidenceError(file, f"holds {len(documents)} YAML documents", "keep one in the file")
    return documents[0] if documents else None


class _Values:
    """Turns nodes into plain values, counting each use of an alias against the limit."""

    def __init__(self, yaml: YAML, file: Location) -> None:
        self._yaml = yaml
        self._file = file
        self._built = 0
        self._enclosing: set[int] = set()

    def of(self, node: Node, depth: int) -> Any:
        self._built += 1
        limits.YAML_VALUES.enforce(self._built, self._file)
        limits.NESTING.enforce(depth, self._file)
        tag = str(node.tag)
        if isinstance(node, ScalarNode):
            if tag in _BUILT_SCALARS:
                return self._yaml.constructor.construct_object(node)
            return node.value if tag in _PLAIN else f"{tag.removeprefix(_CORE)} {node.value}"
        if id(node) in self._enclosing:  # OmegaConf nodes point back at their parent
            return "<enclosing value>"
        self._enclosing.add(id(node))
        value: Any
        if isinstance(node, MappingNode):
            value = self._table(node, depth + 1)
        else:
            value = [self.of(item, depth + 1) for item in node.value]
        self._enclosing.remove(id(node))
        if tag in _PLAIN:
            return value
        content = value if isinstance(value, dict) else {"args": value}
        return {TAG_KEY: tag.removeprefix(_CORE), **content}

    def _table(self, node: MappingNode, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        table: dict[str, Any] = {}
        for key_node, value_node in node.value:
            value = self.of(value_node, depth)
            if key_node.tag == _CORE + "merge":
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        raise ValueError("only tables can be merged with <<")
                    merged = part | merged
                continue
            scalar = isinstance(key_node, ScalarNode)
            key = key_node.value if scalar else str(self.of(key_node, depth))
            earlier = table.setdefault(key, value)
            if earlier is not value and earlier != value:
                raise two_values(self._file, key, key_node.start_mark.line + 1)
        return merged | table
