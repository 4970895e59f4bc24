"""The keys of `data`, with their types and defaults."""

from dataclasses import dataclass, field


@dataclass
class BatchingConfig:
    name: str = "???"
    batch_size: int = 128  # for each device
    num_workers: int = 0  # processes that make batches; they help only with large images
    val_fraction: float = 0.1  # the share held out for validation


@dataclass
class DataConfig(BatchingConfig):
    split_seed: int = 0  # apart from `seed`, so that runs share their validation set


@dataclass
class ImagesConfig(DataConfig):
    """Each training image is distorted at random, by up to these amounts."""

    shift: float = 0.0  # in pixels
    rotate: float = 0.0  # in degrees
    zoom: float = 0.0  # as a share of the image's size
    flip: bool = False  # whether to mirror half of the images


@dataclass
class IdxConfig(ImagesConfig):
    root: str | None = None  # the folder with the four idx files; without it, they are downloaded


@dataclass
class AddingConfig(DataConfig):
    examples: int = 20_000
    steps: int = 100


@dataclass
class CopyConfig(DataConfig):
    examples: int = 20_000
    length: int = 3  # the symbols to remember
    distance: int = 20  # the steps between them and the question
    symbols: int = 8
    noise: bool = False  # unmarked symbols fill those steps


@dataclass
class AgreementConfig(DataConfig):
    examples: int = 10_000
    distractors: int | None = None  # nouns before the verb in the test; otherwise 0 to 4


@dataclass
class OwnData:
    path: str = "???"
    test_fraction: float = 0.2


@dataclass
class ImageFolderConfig(OwnData, ImagesConfig):
    size: int = 32  # every image is stretched to size × size


@dataclass
class ArraysConfig(OwnData, ImagesConfig):
    task: str = "auto"  # auto, classification, regression


@dataclass
class TextConfig(OwnData, BatchingConfig):
    val_fraction: float = 0.05
    test_fraction: float = 0.1
    encoding: str = "utf-8"
    level: str = "characters"  # characters, words
    vocabulary: int = 10_000  # the commonest tokens; the rest share one
    steps: int = 64  # how far back the gradient goes


@dataclass
class ColumnsConfig(OwnData):
    target: str | None = None  # a column's name, or else its position from 1
    columns: list[str] = field(default_factory=list)  # the only inputs, in this order
    ignore: list[str] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)  # inputs, even if they look like row ids
    categories: list[str] = field(default_factory=list)  # columns whose numbers are only labels
    case: str = "auto"  # labels that differ only in their letter case: auto, merge, keep
    encoding: str = "utf-8"
    header: str = "auto"  # auto, true, false
    separator: str | None = None  # comma, semicolon, tab, bar, spaces; found if it is not set
    decimal: str | None = None  # point, comma; found if it is not set
    date_order: str | None = None  # dmy, mdy, ymd; found if it is not set
    # The earliest year that two digits can mean; found if it is not set.
    first_year: int | None = None


@dataclass
class TableConfig(ColumnsConfig, DataConfig):
    task: str = "auto"  # auto, classification, regression
    missing: list[str] | None = None  # the targets that mean no target; otherwise NA, null, ...
    image: str = "auto"  # rows of pixels: auto, none, square, or a shape such as 28x28 or 3x32x32
    text: str | None = None  # the column to read as a sequence
    level: str = "words"
    vocabulary: int = 10_000
    max_length: int = 512  # the tokens of a text that are read


@dataclass
class SeriesConfig(ColumnsConfig, BatchingConfig):
    horizon: int = 1  # the steps to forecast
    window: int | None = None  # the steps to read: 96, or fewer for a short series
    time: str | None = None  # the column that orders the rows, or none
    group: str | None = None  # the column that names each series, if the file has several
    season: int | None = None  # in steps, for the seasonal baseline; otherwise from the dates


DATA_SCHEMAS: dict[str, type] = {
    "data": DataConfig,
    "images": ImagesConfig,
    "idx": IdxConfig,
    "adding": AddingConfig,
    "copy": CopyConfig,
    "agreement": AgreementConfig,
    "text": TextConfig,
    "table": TableConfig,
    "series": SeriesConfig,
    "arrays": ArraysConfig,
    "image_folder": ImageFolderConfig,
}
