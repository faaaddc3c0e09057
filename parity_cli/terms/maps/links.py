"""From names that belong together to pairs of views that can be compared."""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from parity_cli.model.errors import EvidenceError
from parity_cli.model.sides import SIDES, Role
from parity_cli.model.tensors import StoredTensor
from parity_cli.numerics.loading import reshape
from parity_cli.numerics.measurement import Index
from parity_cli.numerics.views import narrow
from parity_cli.terms.maps.binding import Binding, as_slice
from parity_cli.terms.maps.forms import part_of
from parity_cli.terms.maps.rules import PLAIN, Count, Facts, Form

Tensors = Mapping[str, StoredTensor]


class Link(Struct, frozen=True, gc=False):
    """One part, and the view of the whole that should equal it. Unequal shapes: it cannot."""

    binding: Binding
    at: int  # which of its parts
    shapes: tuple[Index, ...]  # of all its parts
    whole: StoredTensor
    baseline: StoredTensor
    candidate: StoredTensor

    @property
    def baseline_name(self) -> str:
        return self.binding.parts[self.at] if self.binding.side else self.binding.whole

    @property
    def candidate_name(self) -> str:
        return self.binding.whole if self.binding.side else self.binding.parts[self.at]

    @property
    def name(self) -> str:
        """The baseline's, unless the candidate's is the more precise."""
        fused = len(self.shapes) > 1 and not self.binding.side
        return self.candidate_name if fused or as_slice(self.baseline_name) else self.baseline_name

    @property
    def rearranges(self) -> bool:
        return len(self.shapes) > 1 or self.binding.form != PLAIN

    def stored_name(self, role: Role) -> str:
        """Of the tensor in the file, of which this may be a slice."""
        name = self.baseline_name if role == "baseline" else self.candidate_name
        while cut := as_slice(name):
            name = cut[0]
        return name

    def view_of(self, role: Role, tensor: StoredTensor) -> StoredTensor:
        """Another tensor of the shape that `role` stores, seen as that side is."""
        name = self.baseline_name if role == "baseline" else self.candidate_name
        tensor = tensor_at({self.stored_name(role): tensor}, name)
        if role != SIDES[self.binding.side]:
            return tensor
        return part_of(tensor, self.shapes, self.at, self.binding.form) or tensor


def tensor_at(tensors: Tensors, name: str) -> StoredTensor:
    if name in tensors or (cut := as_slice(name)) is None:
        return tensors[name]
    stack = tensor_at(tensors, cut[0])
    return reshape(narrow(stack, 0, cut[1], 1), stack.shape[1:])


def links_of(binding: Binding, sides: tuple[Tensors, Tensors]) -> Iterator[Link]:
    if binding.form.padded and not binding.side:  # the baseline's rows may all be real
        binding = replace(binding, form=replace(binding.form, padded=False))
    whole = tensor_at(sides[binding.side], binding.whole)
    parts = [tensor_at(sides[1 - binding.side], name) for name in binding.parts]
    shapes = tuple(part.shape for part in parts)
    for at, part in enumerate(parts):
        view = part_of(whole, shapes, at, binding.form)
        if view is None and whole.shape == part.shape:
            # It must not pass for want of the rearrangement that the rule demands.
            view = reshape(whole, (1, *whole.shape))
        pair = (part, view or whole) if binding.side else (view or whole, part)
        yield Link(binding, at, shapes, whole, *pair)


def with_counts(form: Form, facts: Facts, label: str) -> Form:
    """The form with numbers for `heads` and `kv_heads`. Raises EvidenceError without them."""

    def counted(count: Count) -> int:
        found = facts.get(count, facts.get("heads")) if isinstance(count, str) else count
        if not isinstance(found, int) or (isinstance(count, str) and found < 1):
            raise EvidenceError(
                label,
                "the layout needs the number of attention heads, which neither side states",
                "put the model's config.json beside its weights, or give a map file that says "
                "use = [LAYOUT] and facts = { heads = N, kv_heads = N }",
                code="missing",
            )
        return found

    rope = tuple(map(counted, form.rope)) if isinstance(form.rope, tuple) else counted(form.rope)
    return replace(form, rope=rope, groups=counted(form.groups))
