import numpy as np
import pytest
import torch

from handgrad.datamodules import DATA
from handgrad.datamodules.agreement import NOUNS
from handgrad.datamodules.augmentation import Distortion


def test_adding():
    test = DATA.build("adding", steps=10, examples=50).splits["test"]
    values, marks = test.x.unbind(2)
    assert (marks.view(-1, 2, 5).sum(2) == 1).all()
    assert torch.allclose(values[marks == 1].view(-1, 2).sum(1), test.y[:, 0])
    assert (test.y - 1).square().mean() == pytest.approx(1 / 6, abs=0.01)


@pytest.mark.parametrize("noise", [False, True])
def test_copy(noise):
    test = DATA.build("copy", length=2, distance=5, noise=noise, examples=50).splits["test"]
    assert torch.equal(test.y[:, -2:], test.x[:, :2, :8].argmax(2))
    assert (test.y[:, :-2] == -1).all()
    assert test.x[:, 2:7].sum() == (5 * len(test) if noise else 0)
    assert not test.x[:, -2:, :8].any()


def sentences(data, name):
    x, lengths, y = data.splits[name].take(data.splits[name].rows)
    words = np.array(["", *data.preparation.vocabulary.tokens])
    texts = [tuple(words[row[:length]]) for row, length in zip(x, lengths, strict=True)]
    plural = y.numpy() == 0
    return texts, plural


def test_agreement_has_no_shortcut():
    data = DATA.build("agreement", distractors=2, examples=3000)
    test, plural = sentences(data, "test")
    assert not set(test) & set(sentences(data, "train")[0])
    number = {noun + s: bool(s) for noun in NOUNS for s in ("", "s")}
    nouns = [[number[word] for word in words if word in number] for words in test]
    assert [found[-3] for found in nouns] == plural.tolist()  # the subject
    assert np.mean([found[-1] for found in nouns] == plural) < 0.55  # the nearest noun
    assert np.mean([found[0] for found in nouns] == plural) < 0.8  # the first
    for place in range(-8, 8):  # a fixed position, with a guess where it holds no noun
        guesses = [number.get(words[place], False) for words in test]
        assert np.mean(guesses == plural) < 0.7


def test_a_shift_or_flip_moves_pixels_without_blur():
    image = torch.zeros(50, 1, 6, 8)
    image[:, 0, 2, 2] = 1
    distortion = Distortion(shift=1, flip=True)
    moved = distortion.apply(image, distortion.draw(50, image, np.random.default_rng(0)))
    _, _, rows, columns = (moved > 0.999).nonzero().T
    assert len(rows) == 50
    assert (set(rows.tolist()), set(columns.tolist())) == ({1, 2, 3}, {1, 2, 3, 4, 5, 6})
