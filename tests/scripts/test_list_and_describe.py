import re

import pytest

from handgrad.conf.choices import GROUPS, choices


def needs_no_files(name):
    return not re.search("mnist|fashion|13002|shakespeare|text|table|series|arrays|folder", name)


def test_list_describes_every_choice(handgrad):
    lines = [line for line in handgrad("list").out.splitlines() if line]
    assert all(re.fullmatch(r"\w+[= ]\w+ +\S.*", line) for line in lines)
    assert {"model=torch_lstm", "data=mnist"} < {line.split()[0] for line in lines}


@pytest.mark.parametrize(
    "choice",
    [f"{group}={name}" for group in GROUPS for name in choices(group) if needs_no_files(name)],
)
def test_every_choice_builds(handgrad, choice):
    assert re.search(r"total +[\d,]+", handgrad("describe", choice).out)


def test_describe_shows_shapes_parameters_and_receptive_fields(handgrad):
    text = handgrad("describe", "model=lenet").out
    assert re.search(r"enlarge +Upsample +1×28×28", text)
    assert re.search(r"conv2 +Conv2d +16×10×10 +2,416 +14×14", text)
    assert re.search(r"total +61,706", text)


def test_help_shows_the_keys_of_the_choices_given(handgrad):
    outcome = handgrad("train", "model=lenet", "--help")
    assert not outcome.failed
    assert "kernel_size: 5" in outcome.out
