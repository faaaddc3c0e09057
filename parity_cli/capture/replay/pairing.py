"""Which call of the baseline a call of the candidate stands for."""

from collections import defaultdict
from collections.abc import Callable

from parity_cli.capture.replay.calls import Call
from parity_cli.capture.replay.passes import Recording

_MOST_TRIED = 8


def _below(call: Call, scope: Call) -> str:
    return call.path.removeprefix(scope.path).lstrip(".")


def _same_kind(first: object, second: object) -> bool:
    return type(first).__name__ == type(second).__name__


class Pairing:
    """By weights, within the innermost pair around. Inputs, names and order settle the rest."""

    def __init__(self, recording: Recording) -> None:
        self._calls, self._weights = recording.calls, recording.weights
        self._by_key: dict[object, list[Call]] = defaultdict(list)
        for call in self._calls:
            self._by_key[self._weights.keys.get(call.module)].append(call)
        self._taken: set[Call] = set()

    def partner(self, call: Call, has_inputs_of: Callable[[Call], bool]) -> Call | None:
        if call.parent is None:
            return self._calls[0]
        scope = call.parent.nearest(lambda around: around.partner is not None)
        within = scope.partner or self._calls[0]
        weights, key = self._weights, self._weights.keys.get(call.module)

        def free(options: list[Call]) -> list[Call]:
            inside = range(within.index + 1, within.end)
            return [o for o in options if o.index in inside and o not in self._taken]

        def named(option: Call) -> bool:
            return _below(option, within) == _below(call, scope) or option.path == call.path

        if not weights.has_weights(call.module):
            options = [o for o in free(self._by_key[None]) if not weights.has_weights(o.module)]
            found = _without_weights(call, options, within, named, has_inputs_of)
        elif key is not None and (options := free(self._by_key[key])):
            found = self._by_weights(call, options, named, has_inputs_of)
        else:  # its weights differ, so only a name is left to go by
            lone = [o for o in free(self._calls[within.index : within.end]) if named(o)]
            found = next((o for o in lone if weights.has_weights(o.module)), None)
            if found is not None and _is_whole(weights.keys.get(found.module)):
                found = None
        if found is not None:
            self._taken.add(found)
        return found

    def _by_weights(
        self,
        call: Call,
        options: list[Call],
        named: Callable[[Call], bool],
        has_inputs_of: Callable[[Call], bool],
    ) -> Call | None:
        best = options[0]
        if len(options) > 1:
            tried = dict.fromkeys([*options[:_MOST_TRIED], *filter(named, options)])
            best = max(
                list(tried)[: 2 * _MOST_TRIED],
                key=lambda o: (has_inputs_of(o), named(o), _same_kind(o.module, call.module)),
            )
        keys = self._weights.keys
        wraps_it = not _same_kind(best.module, call.module) and any(
            keys.get(inner) == keys[call.module] and _same_kind(inner, best.module)
            for inner in call.module.modules()
        )
        return None if wraps_it else best


def _is_whole(key: object) -> bool:
    """Whether the other side has a module with just these weights."""
    return hasattr(key, "digest")


def _without_weights(
    call: Call,
    options: list[Call],
    within: Call,
    named: Callable[[Call], bool],
    has_inputs_of: Callable[[Call], bool],
) -> Call | None:
    def rank(option: Call) -> int:
        fed_alike, alike = has_inputs_of(option), _same_kind(option.module, call.module)
        leaves = not option.module._modules and not call.module._modules
        reasons = (
            fed_alike and named(option),
            fed_alike and alike,
            named(option),
            fed_alike and leaves,
            alike and option.parent is within,
            True,
        )
        return reasons.index(True)

    tried = dict.fromkeys([*options[:_MOST_TRIED], *list(filter(named, options))[:_MOST_TRIED]])
    ranks = {option: rank(option) for option in tried}
    return min(
        (option for option in ranks if ranks[option] < 5), key=ranks.__getitem__, default=None
    )
