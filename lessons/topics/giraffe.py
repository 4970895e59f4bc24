"""The giraffe's neck: the next word needs memory"""

from typing import Annotated, Literal

import torch
from torch import nn

from handgrad.lessons.fitting import fit
from handgrad.lessons.page import Page, Seed
from handgrad.models.building import build_model
from handgrad.models.data_shape import DataShape
from handgrad.models.layers import CrossEntropyLoss

WORDS = {
    "english": ("giraffe", "hippo", "neck", "really", "long", "short"),
    "chinese": ("长颈鹿", "河马", "脖子", "真", "长", "短"),
}


def explain(
    page: Page, language: Literal["english", "chinese"] = "english",
    gap: Annotated[int, 0, 200] = 0, seed: Seed = 0,
) -> None:  # fmt: skip
    words = WORDS[language]
    x = torch.tensor([[animal, 2, *[3] * gap] for animal in (0, 1)])
    y = torch.tensor([0, 1])
    page.say(
        f"Two sentences differ in their first word and in their last. A model that sees only "
        f"“{words[x[0, -1]]}” can do no better than to give each ending one half. An RNN can keep "
        "the animal in its state, hₜ = tanh(W_H hₜ₋₁ + W_I xₜ + b). `gap` adds words to "
        "remember it across."
    )

    def trained(**settings: object) -> torch.Tensor:
        model: nn.Module = build_model(settings, DataShape((x.shape[1],), 2, vocabulary=4), seed)
        fit(model, lambda: CrossEntropyLoss()(model(x), y), steps=150, lr=0.02)
        return model(x).softmax(dim=1)[:, 0]

    one_word = trained(name="mlp", hidden_sizes=[16], window=1, embedding_size=8)
    recurrent = trained(name="rnn", hidden_size=16, embedding_size=8)
    sentences = [" ".join(words[token] for token in row[:6]) + " ..." * (gap > 4) for row in x]
    header = ["so far", f"p({words[4]}), one word", f"p({words[4]}), RNN"]
    page.table(header, zip(sentences, one_word, recurrent, strict=True), digits=3)
    if recurrent[0] > 0.9 and recurrent[1] < 0.1:
        page.say("This RNN learned to keep the animal.")
    else:
        page.say(
            "This RNN did not learn to keep the animal. The gradient has to cross the whole gap "
            "to teach it that: see the lesson `jacobians`, or try another seed."
        )
