"""handgrad sample: text from a trained language model."""

import sys

from handgrad.pages.terminal import print_notes
from handgrad.scripts.main import main
from handgrad.scripts.stored import add_device, device_explained, run_parser


def run(words: list[str]) -> None:
    parser = run_parser("sample", __doc__)
    parser.add_argument("--prompt", default="", help="the text to go on from")
    parser.add_argument(
        "--length", type=int, default=500, help="in characters or words (default: 500)"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.8, help="0 takes the likeliest (default: 0.8)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, help="another one gives another text (default: 0)"
    )
    add_device(parser, default="cpu")
    options = parser.parse_args(words)
    from handgrad.storage.trained import load

    with device_explained(options.device):
        trained = load(options.run, options.trust, options.device)
        print(trained.sample(options.prompt, options.length, options.temperature, options.seed))
    print_notes(trained.notes, sys.stderr)


if __name__ == "__main__":
    main(["sample", *sys.argv[1:]])
