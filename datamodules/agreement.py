"""Generated English: does `is` or `are` come next? After Linzen, Dupoux and Goldberg (2016).

    behind the old walls , the writer of the famous books -> is

Every noun's number is drawn on its own, so no noun but the subject says anything. Openings and
adjectives move the subject about, counted from either end.
"""

from random import Random
from typing import Any

import numpy as np

from handgrad.datamodules.base import DATA, Data
from handgrad.datamodules.memory import TEST_EXAMPLES
from handgrad.datamodules.table import from_table
from handgrad.errors import UserError
from handgrad.inputs.file_format import FileFormat
from handgrad.inputs.tables.reading import Expected, parse_table
from handgrad.inputs.tables.roles import Wishes

NOUNS = "book writer key door farmer garden letter pilot river student table wall".split()  # noqa: SIM905
ADJECTIVES = "old new small famous quiet red strange tall".split()  # noqa: SIM905
PREPOSITIONS = "of near behind beside with under".split()  # noqa: SIM905
OPENERS = "today perhaps however sadly".split()  # noqa: SIM905
USUAL_DISTRACTORS, MOST_DISTRACTORS, MOST_EXAMPLES = 4, 50, 200_000


def sentence(random: Random, distractors: int) -> tuple[str, str]:
    """The words up to the verb, and the verb."""

    def phrase(plural: bool) -> list[str]:
        adjectives = random.sample(ADJECTIVES, random.randrange(3))
        return ["the", *adjectives, random.choice(NOUNS) + "s" * plural]

    def aside() -> list[str]:
        return [random.choice(PREPOSITIONS), *phrase(random.random() < 0.5)]

    words = random.choice([[], [random.choice(OPENERS)]]) + random.choice([[], [*aside(), ","]])
    plural = random.random() < 0.5
    words += phrase(plural)
    for _ in range(distractors):
        words += aside()
    return " ".join(words), "are" if plural else "is"


@DATA.register("agreement")
def load(distractors: int | None = None, examples: int = 10_000, **options: Any) -> Data:
    """0 to 4 nouns stand between subject and verb.

    With `distractors`, training has up to that many, and every test sentence exactly that many.
    """
    if not (0 <= (distractors or 0) <= MOST_DISTRACTORS and 100 <= examples <= MOST_EXAMPLES):
        raise UserError(
            f"data.distractors must be from 0 to {MOST_DISTRACTORS}, and data.examples "
            f"from 100 to {MOST_EXAMPLES:,}"
        )
    counts = range(USUAL_DISTRACTORS + 1 if distractors is None else distractors + 1)
    random, verbs = Random(0), dict[str, str]()  # no sentence twice, so none of the test's trains
    while len(verbs) < TEST_EXAMPLES + examples:
        exact = distractors is not None and len(verbs) < TEST_EXAMPLES
        verbs.update([sentence(random, counts[-1] if exact else random.choice(counts))])
    lines = ["sentence\tverb", *map("\t".join, verbs.items())]
    table = parse_table("\n".join(lines).encode(), "agreement", FileFormat(), Expected("verb"))
    return from_table(
        table, "verb", Wishes(text="sentence"), test=np.arange(TEST_EXAMPLES), **options
    )
