"""A plain cell's backward pass as a Python function, in the names of the cell's own source."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from torch import Tensor, nn

from handgrad.compiler.derivatives import Gradients, derive
from handgrad.compiler.graph import Obstacle, Value, in_order
from handgrad.compiler.printing import ATOM, SIGN, Matrix, Printer
from handgrad.compiler.reading.names import NamingTape, unused
from handgrad.compiler.reading.reader import Reader
from handgrad.compiler.reading.sources import Noise, Source
from handgrad.compiler.reading.spelling import Speller
from handgrad.compiler.reading.surroundings import Surroundings
from handgrad.errors import UserError
from handgrad.models.recurrent.plain.forms import find_form
from handgrad.models.recurrent.plain.nested import tensors
from handgrad.models.recurrent.plain.noted_step import NotedStep


def backward_source(cell: nn.Module, x: Tensor) -> str:
    """`x` is one step's input."""
    form = find_form(cell, x, None, None)
    _, before = form.split(cell(*form.arguments(cell, x, form.start(cell, x))))
    step = NotedStep(NamingTape, cell, form, x, before, Surroundings(cell).tensors)
    try:
        step.check()
        reader = Reader(step.tape, step.states, list(map(step.tape.place, step.results)))
    except Obstacle as obstacle:
        raise UserError(f"cannot derive {type(cell).__name__}, as the cell {obstacle}") from None
    return _Function(cell, reader, step.tape, tensors(step.state)).text()


class _Function:
    def __init__(
        self, cell: nn.Module, reader: Reader, tape: NamingTape, states: Sequence[Tensor]
    ) -> None:
        self._cell, self._sources, self._speller = cell, reader.sources, Speller(tape, cell)
        # An output that is also a state needs no gradient of its own.
        outputs = {
            p: y for p, y in reader.step.outputs.items() if y not in reader.step.states.values()
        }
        self._step = step = replace(reader.step, outputs=outputs)
        self._gradients: Gradients = derive(step)
        self._values = in_order([*step.states, *step.results, *self._gradients.results])
        self._names: dict[Value, str] = {}
        self._taken = {"torch", "cell"}
        self._weights: dict[str, str] = {}  # each one's expression, by its variable

        variables = tape.names(states)
        self._x = step.graph.leaf("input", step.shapes.inputs[0], 0)
        self._arguments = [self._name(self._x, "x")]
        state_names = [variables[tape.place(state)] for state in states]
        for previous, name in zip(step.states, state_names, strict=True):
            self._arguments.append(self._name(previous, f"{name}_prev"))
        for d, name in zip(self._gradients.states, state_names, strict=True):
            self._arguments.append(self._name(d, f"d{name}"))
        for place, name in variables.items():
            if reader.depends_on_examples(place):
                with suppress(Obstacle):  # its first axis does not go over the examples
                    self._name(reader.elements.by_example(reader.labels(place)), name)
        for part, y in outputs.items():
            d = step.graph.leaf("d_output", y.width, *part)
            self._arguments.append(self._name(d, f"d{self._name(y, 'output')}"))
        self._name_other_leaves()
        self._matrices = [self._matrix(array) for array in range(len(step.shapes.matrices))]
        self._printer = Printer(step, self._gradients, self._names, self._matrices, tape.numbers)

    def _reserve(self, wish: str) -> str:
        name = unused(wish, self._taken)
        self._taken.add(name)
        return name

    def _name(self, value: Value, wish: str) -> str:
        if value not in self._names:
            self._names[value] = self._reserve(wish)
        return self._names[value]

    def _weight(self, source: Source) -> str:
        """A variable named after the attribute: `cell.ih.weight` gives `ih_weight`."""
        code = self._speller.source(source)
        path = re.search(r"cell\.((?:\w+\b(?!\()|[.\[\]])+)", code)
        name = self._reserve("_".join(re.findall(r"\w+", path[1])) if path else "fixed")
        self._weights[name] = code
        return name

    def _name_other_leaves(self) -> None:
        for leaf in self._values:
            if leaf.operation == "vector":
                self._names[leaf] = self._weight(self._sources.vectors[leaf.detail.array])
            elif leaf.operation == "input" and leaf is not self._x:
                source = self._sources.inputs[leaf.detail.array - 1]
                self._names.pop(leaf, None)
                self._arguments.append(
                    self._name(leaf, source.kind if isinstance(source, Noise) else "mask")
                )

    def _matrix(self, array: int) -> Matrix:
        source, shape = self._sources.matrices[array], self._step.shapes.matrices[array]
        is_used = any(y.operation == "product" and y.detail.array == array for y in self._values)
        is_transposed = source.methods == (("permute", (1, 0)),)
        name = (
            self._weight(source._replace(methods=()) if is_transposed else source)
            if is_used
            else ""
        )
        return Matrix(name, shape, is_transposed)

    def _weight_gradients(self) -> tuple[list[str], dict[str, str]]:
        """The statements, and the variable that then holds each weight's gradient."""
        printer, lines, variables = self._printer, [], {}
        for vector, d in self._gradients.vectors.items():
            name = self._names[vector]
            variables[name] = printer.reserve(f"d{name}")
            lines.append(f"{variables[name]} = {printer.rows(d).within(ATOM)}.sum(0)")
        for product, d in self._gradients.products.items():
            matrix, x = self._matrices[product.detail.array], product.operands[0]
            left, right = (x, d) if matrix.is_transposed else (d, x)
            term = f"{printer.rows(left).within(ATOM)}.T @ {printer.rows(right).within(SIGN)}"
            if matrix.name not in variables:
                name = variables[matrix.name] = printer.reserve(f"d{matrix.name}")
                if matrix.part(product) == matrix.name:
                    lines.append(f"{name} = {term}")
                    continue
                lines.append(f"{name} = torch.zeros_like({matrix.name})")
            lines.append(f"{matrix._replace(name=variables[matrix.name]).part(product)} += {term}")
        return lines, {
            self._weights[name]: d
            for name, d in variables.items()
            if "cell." in self._weights[name]
        }

    def text(self) -> str:
        printer, gradients = self._printer, self._gradients
        forward = printer.statements(self._step.results)
        backward = printer.statements(gradients.results)
        sums, weights = self._weight_gradients()
        dx = printer.rows(gradients.inputs[self._x]).code if self._x in gradients.inputs else "None"
        returned = [dx, *(printer.rows(d).code for d in gradients.states.values()), "d_weights"]
        sections = [
            [
                '"""One step back through the cell. Tensors are (batch, size).',
                "",
                "`dv` means dL/dv. For a state that is the output, add the output's gradient.",
                '"""',
                *(f"{name} = {code}" for name, code in self._weights.items()),
            ],
            ["# the step", *forward],
            ["# the chain rule, from the step's last line to its first", *backward],
            ["# this step's share of the weights' gradients", *sums],
            ["d_weights = {", *(f'    "{code}": {d},' for code, d in weights.items()), "}"],
        ]
        sections[-1].append(f"return {', '.join(returned)}")
        body = "\n\n".join(
            "\n".join(f"    {line}".rstrip() for line in lines) for lines in sections
        )
        return f"import torch\n\n\ndef step_backward(cell, {', '.join(self._arguments)}):\n{body}\n"
