"""Generated English: does `is` or `are` come next? After Linzen, Dupoux and Goldberg (2016).

    behind the old walls , the writer of the famous books -> is

Each noun is made singular or plural independently, so only the subject says which verb is right.
Openings and adjectives vary the subject's distance from both the start and the end of the sentence.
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
USUAL_DISTRACTORS = 4
MOST_DISTRACTORS = 50
MOST_EXAMPLES = 200_000


def sentence(random: Random, distractors: int) -> tuple[str, str]:
    """The words up to the verb, and the verb."""

    def phrase(plural: bool) -> list[str]:
        adjectives = random.sample(ADJECTIVES, random.randrange(3))
        noun = random.choice(NOUNS)
        if plural:
            noun += "s"
        return ["the", *adjectives, noun]

    def aside() -> list[str]:
        return [random.choice(PREPOSITIONS), *phrase(random.random() < 0.5)]

    def maybe(words: list[str]) -> list[str]:
        return random.choice([[], words])

    words = maybe([random.choice(OPENERS)]) + maybe([*aside(), ","])
    plural = random.random() < 0.5
    words += phrase(plural)
    for _ in range(distractors):
        words += aside()
    return " ".join(words), "are" if plural else "is"


@DATA.register("agreement")
def load(distractors: int | None = None, examples: int = 10_000, **options: Any) -> Data:
    """By default, 0 to 4 distracting nouns stand between the subject and the verb.

    With `distractors`, a training sentence has up to that many, and a test sentence exactly that
    many.
    """
    if not (0 <= (distractors or 0) <= MOST_DISTRACTORS and 100 <= examples <= MOST_EXAMPLES):
        raise UserError(
            f"data.distractors must be from 0 to {MOST_DISTRACTORS}, and data.examples "
            f"from 100 to {MOST_EXAMPLES:,}"
        )
    most = USUAL_DISTRACTORS if distractors is None else distractors
    random = Random(0)
    # A dict holds each sentence once, so no test sentence is also trained on. The test comes first.
    verbs: dict[str, str] = {}
    while len(verbs) < TEST_EXAMPLES + examples:
        if distractors is not None and len(verbs) < TEST_EXAMPLES:
            count = distractors
        else:
            count = random.choice(range(most + 1))
        words, verb = sentence(random, count)
        verbs[words] = verb
    lines = ["sentence\tverb", *map("\t".join, verbs.items())]
    table = parse_table("\n".join(lines).encode(), "agreement", FileFormat(), Expected("verb"))
    return from_table(
        table, "verb", Wishes(text="sentence"), test=np.arange(TEST_EXAMPLES), **options
    )
