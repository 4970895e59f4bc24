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
MOST_WORDS_SHOWN = 6


def explain(
    page: Page,
    language: Literal["english", "chinese"] = "english",
    gap: Annotated[int, 0, 200] = 0,
    seed: Seed = 0,
) -> None:
    words = WORDS[language]
    giraffe, hippo, neck, really, long, short = words
    # A token is a word's place in `words`. Class 0 is "long", and class 1 is "short".
    x = torch.tensor([[animal, 2] + [3] * gap for animal in (0, 1)])
    y = torch.tensor([0, 1])
    page.say(
        f"This lesson trains two models to predict the last word of two sentences: “{giraffe} "
        f"{neck} {long}” and “{hippo} {neck} {short}”. The right ending depends on the first word. "
        f"The input `gap` puts that many copies of “{really}” before the ending, so that the "
        "animal has to be remembered for longer."
    )
    page.say(
        f"The first model sees only the latest word, “{words[x[0, -1]]}”. That is the same in both "
        "sentences, so it can do no better than to give each ending a probability of one half. "
        "The second model is an RNN, which can keep the animal in its state h. At each step t, it "
        "computes a new state from the old one and the word xₜ, with the weights W_H and W_I and "
        "the bias b:"
    )
    page.formula("hₜ = tanh(W_H hₜ₋₁ + W_I xₜ + b)")

    def trained(**settings: object) -> torch.Tensor:
        """Train a model, and return its probability of "long" for each sentence."""
        model: nn.Module = build_model(settings, DataShape((x.shape[1],), 2, vocabulary=4), seed)
        fit(model, lambda: CrossEntropyLoss()(model(x), y), steps=150, lr=0.02)
        return model(x).softmax(dim=1)[:, 0]

    one_word = trained(name="mlp", hidden_sizes=[16], window=1, embedding_size=8)
    recurrent = trained(name="rnn", hidden_size=16, embedding_size=8)
    sentences = []
    for tokens in x:
        sentence = " ".join(words[token] for token in tokens[:MOST_WORDS_SHOWN])
        if len(tokens) > MOST_WORDS_SHOWN:
            sentence += " ..."
        sentences.append(sentence)
    page.say(f"The table gives each model's probability that the next word is “{long}”.")
    header = ["so far", f"p({long}), one word", f"p({long}), RNN"]
    page.table(header, zip(sentences, one_word, recurrent, strict=True), digits=3)
    if recurrent[0] > 0.9 and recurrent[1] < 0.1:
        page.say("This RNN learned to keep the animal in its state.")
    else:
        page.say(
            "This RNN did not learn to keep the animal in its state. To teach it that, the "
            "gradient has to travel back across the whole gap. The lesson `jacobians` shows what "
            "happens to it on the way. You can also try another seed."
        )
