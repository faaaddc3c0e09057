"""Where the values of an OCDBT store lie.

tensorstore decodes the manifest and each node, but from memory. So every byte comes through a
Location, which serves URLs and clusters, and no path in the store can lead outside its folder.
"""

from functools import cache
from typing import Any
from urllib.parse import unquote

from parity_cli.model.source import Location
from parity_cli.readers import limits
from parity_cli.readers.damage import ended_early
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.readers.tensors.archive import Extent
from parity_cli.readers.tensors.pieces import damaged, needs_extra
from parity_cli.readers.tensors.shard_index import listed_file

MANIFEST = "manifest.ocdbt"


class Ocdbt:
    def __init__(self, folder: Location) -> None:
        with needs_extra(folder, "an Orbax checkpoint", "orbax"):
            import tensorstore
        self._tensorstore: Any = tensorstore
        self._manifest = listed_file(folder, MANIFEST, folder / "_METADATA")
        self._file = cache(lambda path: listed_file(folder, path, self._manifest))
        self._entries = self._walk()

    def get(self, key: str) -> Extent | None:
        entry = self._entries.get(key.encode(errors="replace"))
        if isinstance(entry, bytes):
            return Extent(MemoryLocation(f"{self._manifest} ({key})", entry), 0, len(entry))
        return None if entry is None else self._extent(entry)

    def _extent(self, reference: str) -> Extent:
        _, base, path, offset, length = reference.split(":")
        file = self._file(unquote(base) + unquote(path))
        if int(offset) + int(length) > file.size():
            raise ended_early(file, int(offset) + int(length))
        return Extent(file, int(offset), int(length))

    def _decoded(self, extent: Extent, key: str, node: str | None) -> Any:
        limits.HEADER_BYTES.enforce(extent.length, extent.source)
        content = extent.read(0, extent.length)
        try:
            store = self._tensorstore.KvStore.open("memory://").result()
            store[key] = content
            return self._tensorstore.ocdbt.dump(store, node).result()
        except ValueError as error:
            raise damaged(extent.source, "is a damaged part of an OCDBT store") from error

    def _walk(self) -> dict[bytes, bytes | str]:
        """Each key of the newest version, with its value or a reference to it."""
        whole = Extent(self._manifest, 0, self._manifest.size())
        versions = (self._decoded(whole, MANIFEST, None) or {}).get("versions")
        root = versions[-1]["root"].get("location") if versions else None
        if not root:
            raise damaged(self._manifest, "lists no data")
        entries: dict[bytes, bytes | str] = {}
        pending, seen = [(b"", root)], set()
        while pending:
            prefix, reference = pending.pop()
            if reference in seen:
                raise damaged(self._manifest, "its tree holds a node twice")
            seen.add(reference)
            kind, base, path, _, length = reference.split(":")
            moved = f"{kind}:{base}:{path}:0:{length}"
            node = self._decoded(self._extent(reference), unquote(base) + unquote(path), moved)
            for entry in node["entries"]:
                if node["height"]:
                    pending.append((prefix + entry["subtree_common_prefix"], entry["location"]))
                else:
                    value = entry.get("indirect_value") or entry["inline_value"]
                    entries[prefix + entry["key"]] = value
            limits.ARRAY_CHUNKS.enforce(len(entries) + len(pending), self._manifest)
        return entries
