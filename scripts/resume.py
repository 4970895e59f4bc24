"""handgrad resume: go on with a run in its own folder, exactly where it was last saved."""

import sys

from handgrad.conf.model_schema import source_name
from handgrad.conf.resuming import stored_config
from handgrad.conf.schema import CHANGEABLE
from handgrad.errors import UserError
from handgrad.scripts.main import main
from handgrad.scripts.stored import run_parser
from handgrad.storage import files, sweeps
from handgrad.training.job import RunRequest, start


def run(words: list[str]) -> None:
    parser = run_parser("resume", __doc__)
    parser.add_argument("settings", metavar="KEY=VALUE", nargs="*", help=", ".join(CHANGEABLE))
    options = parser.parse_intermixed_args(words)
    folder = options.run.expanduser()
    if folder.name == "last.ckpt":
        folder = folder.parent.parent
    if (folder / sweeps.SWEEP).exists():
        raise UserError(f"{folder} is a sweep: run its command again, with run_dir={folder}")
    config = stored_config(files.read_settings(folder), options.settings, folder / files.CONFIG)
    from handgrad.models.importing import trusted_folders

    start(RunRequest(config, folder, trusted_folders(source_name(config.model), options.trust)))


if __name__ == "__main__":
    main(["resume", *sys.argv[1:]])
