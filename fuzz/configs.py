"""Configs in every text format, read and compared, and the same text as a policy."""

from contextlib import suppress

from parity_cli.checks.configs.check import compare_configs
from parity_cli.checks.configs.layout import layout_changes
from parity_cli.model.errors import UsageError
from parity_cli.model.strict_json import dumps
from parity_cli.readers.configs import looks_like_config, read_config
from parity_cli.readers.stores.local import MemoryLocation
from parity_cli.terms.loading import read_policy
from parity_cli.terms.terms import Terms
from tests.cases.test_configs import FORMATS
from tests.cases.test_reruns import GIN
from tests.command import FIXTURES

_OTHER = read_config(MemoryLocation("other", FORMATS["c.json"].encode()))


def seeds():
    files = [FIXTURES / "cases/baseline/trainer_config.resolved.json", FIXTURES / "policy.toml"]
    aliases = b"a: &a {x: [1, .inf], y: !!set {z}}\nb: {<<: *a, t: 2020-01-01}\n"
    return [
        aliases,
        *map(str.encode, (GIN, *FORMATS.values())),
        *(file.read_bytes() for file in files),
    ]


def parse(data):
    file = MemoryLocation("config", data)
    with suppress(UsageError):
        read_policy(file)
    looks_like_config(file)
    config = read_config(file)
    layout_changes(config, _OTHER)
    dumps(compare_configs({"config": (config, _OTHER)}, Terms()))
