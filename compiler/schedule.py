"""A step's two passes as stages, and what the forward pass keeps for the backward pass."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from handgrad.compiler.derivatives import Wanted, derive
from handgrad.compiler.graph import Part, Step, Value, in_order
from handgrad.compiler.stages import Area, Phase, ProductStage, RowStage, Slot, Stage, Stager

_LEAF_AREAS = {
    "input": Area.STEPS,
    "d_output": Area.STEPS,
    "previous": Area.PREVIOUS,
    "d_state": Area.INCOMING,
    "vector": Area.FIXED,
    "number": Area.FIXED,
}


class MatrixGradient(NamedTuple):
    """dW = d.T @ x, over the rows of all steps."""

    product: Value
    d: Slot
    x: Slot


@dataclass(eq=False)
class Pass:
    is_backward: bool
    phases: dict[Phase, tuple[Stage, ...]]
    carried: tuple[Value, ...]  # the states, or their gradients
    results: dict[Part, tuple[Value, Slot]]  # the outputs, or the inputs' gradients
    record: tuple[Slot, ...]
    matrix_gradients: tuple[MatrixGradient, ...] = ()
    vector_gradients: dict[Value, Slot] = field(default_factory=dict)

    @cached_property
    def stages(self) -> list[Stage]:
        return [stage for phase in Phase for stage in self.phases[phase]]

    @cached_property
    def row_stages(self) -> list[RowStage]:
        return [stage for stage in self.stages if isinstance(stage, RowStage)]

    @cached_property
    def products(self) -> list[ProductStage]:
        return [stage for stage in self.stages if isinstance(stage, ProductStage)]

    @cached_property
    def slots(self) -> list[Slot]:
        """Every slot that a stage uses, or that holds a result."""
        found = [slot for _, slot in self.results.values()]
        for rows in self.row_stages:
            found += [*rows.reads.values(), *(slot for _, slot in rows.writes)]
        for product in self.products:
            found += [slot for slot in (product.operand, product.start, product.to) if slot]
        return list(dict.fromkeys(found))

    def leaves(self, *operations: str) -> list[Value]:
        """The values of these kinds that the stages read."""
        wholes = [slot.whole for slot in self.slots if slot.area != Area.SUMS]
        return [value for value in dict.fromkeys(wholes) if value.operation in operations]

    @cached_property
    def result_widths(self) -> dict[int, int]:
        """How many columns it computes of each output, or of each input's gradient."""
        widths: dict[int, int] = {}
        for part, (value, _) in self.results.items():
            widths[part.array] = widths.get(part.array, 0) + value.width
        return widths

    @cached_property
    def computed_matrices(self) -> set[int]:
        return {gradient.product.detail.array for gradient in self.matrix_gradients}

    @cached_property
    def computed_vectors(self) -> set[int]:
        return {vector.detail.array for vector in self.vector_gradients}

    def __str__(self) -> str:
        lines = []
        for phase, stages in self.phases.items():
            lines += [f"{phase.name.lower()}:", *(f"  {stage}" for stage in stages)]
        lines += [f"result {part} = {slot}" for part, (_, slot) in self.results.items()]
        lines += [f"d {g.product.detail} += {g.d}.T @ {g.x}" for g in self.matrix_gradients]
        return "\n".join(lines)


class Schedule:
    """All that a back end needs to know of a step. The step must have been cut into blocks."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self._backward: dict[Wanted, Pass] = {}
        self._record = _choose_record(step)
        # What a later stage of the forward pass reads too need not be stored in two places.
        for stage in self._stage_forward().row_stages:
            for value in stage.reads.keys() & self._record.keys():
                if value.operation not in ("slice", "product"):
                    self._record[value] = self._record[value]._replace(area=Area.RECORD)
        self.forward = self._stage_forward()

    def _stage_forward(self) -> Pass:
        step = self.step
        stores = [(new, Slot(Area.RECORD, previous)) for previous, new in step.states.items()]
        stores += [pair for pair in self._record.items() if pair not in stores]
        given = _leaves([*step.states, *step.results])
        stager = Stager(given, step.states, stores, step.outputs.values())
        return Pass(
            is_backward=False,
            phases={phase: stager.stages(phase) for phase in Phase},
            carried=tuple(step.states),
            results={part: (y, stager.results[y]) for part, y in step.outputs.items()},
            record=tuple(slot for _, slot in stores),
        )

    @cached_property
    def everything(self) -> Wanted:
        shapes = self.step.shapes
        return Wanted(frozenset(range(len(shapes.inputs))), frozenset(range(len(shapes.matrices))))

    def __getstate__(self) -> dict[str, Any]:
        """A hand-written backward pass is a function, so another process gets its stages."""
        self.backward(self.everything)
        return vars(self) | {"step": replace(self.step, hand_written=None)}

    def backward(self, wanted: Wanted) -> Pass:
        if wanted not in self._backward:
            self._backward[wanted] = self._make_backward(wanted)
        return self._backward[wanted]

    def _make_backward(self, wanted: Wanted) -> Pass:
        gradients = derive(self.step, wanted)
        operands = [product.operands[0] for product in gradients.products]
        given = _leaves([*gradients.states, *gradients.results, *operands]) | self._record
        stores = [(d, Slot(Area.OUTGOING, leaf)) for leaf, d in gradients.states.items()]
        # Two vectors with the same gradient, such as two biases, share one sum.
        stores += [(d, Slot(Area.SUMS, d)) for d in dict.fromkeys(gradients.vectors.values())]
        results = [*gradients.inputs.values(), *gradients.products.values()]
        stager = Stager(given, gradients.states, stores, results)
        return Pass(
            is_backward=True,
            phases={phase: stager.stages(phase) for phase in Phase},
            carried=tuple(gradients.states),
            results={x.detail: (d, stager.results[d]) for x, d in gradients.inputs.items()},
            record=self.forward.record,
            matrix_gradients=tuple(
                MatrixGradient(product, stager.results[d], given[product.operands[0]])
                for product, d in gradients.products.items()
            ),
            vector_gradients={x: Slot(Area.SUMS, d) for x, d in gradients.vectors.items()},
        )


def _leaves(results: list[Value]) -> dict[Value, Slot]:
    leaves = [value for value in in_order(results) if value.operation in _LEAF_AREAS]
    return {leaf: Slot(_LEAF_AREAS[leaf.operation], leaf) for leaf in leaves}


def _choose_record(step: Step) -> dict[Value, Slot]:
    """The values that the forward pass stores for each row, and their slots.

    The backward pass computes a value again if the stored ones suffice for that, as for tanh(c).
    """
    forward = in_order(step.results)
    is_forward = set(forward)
    needed = set(in_order(derive(step).results, given=is_forward)) & is_forward
    multiplied = {value.operands[0] for value in forward if value.operation == "product"}

    record: dict[Value, Slot] = {}
    for previous, new in step.states.items():
        if new.operation not in _LEAF_AREAS:
            record.setdefault(new, Slot(Area.RECORD, previous))
    available: set[Value] = set(record)
    for value in forward:
        if not value.operands or value in record:
            available.add(value)
        elif value in multiplied:
            record[value] = Slot(Area.RECORD, value)
        elif value.is_element_wise and available.issuperset(value.operands):
            available.add(value)
        elif value in needed:
            record[value] = Slot(Area.KEPT, value)
        available.update(record)
    return record
