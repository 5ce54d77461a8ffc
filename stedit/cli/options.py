"""Typer option and argument types that several commands share."""

from typing import Annotated

from typer import Argument, Option

Store = Annotated[
    str | None,
    Option(
        metavar="URI",
        help="The store: a directory or s3:// URI. [default: STEDIT_STORE, else ~/.stedit]",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Model = Annotated[
    str,
    Option(
        "--model", metavar="MODEL", help="A run's name, RUN@STEP, a model's path or URI, or best."
    ),
]
Recipe = Annotated[str, Option(metavar="NAME|FILE", help="A named recipe or a YAML file.")]
InheritedRecipe = Annotated[
    str | None,
    Option(metavar="NAME|FILE", help="A named recipe or a YAML file. [default: the model's]"),
]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="[KEY=VALUE]...", help="Recipe overrides, such as train.steps=200."),
]
Dataset = Annotated[
    str | None,
    Option(
        "--dataset",
        metavar="DATASET",
        help="A prepared dataset's name, path or URI, or synthetic. [default: the recipe's]",
    ),
]
Name = Annotated[
    str | None,
    Option(
        metavar="RUN",
        help="The run name; repeat it to resume. [default: from a hash of the settings]",
    ),
]
Address = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT",
        help="A Ray cluster to join. [default: RAY_ADDRESS, else an embedded cluster]",
    ),
]
Study = Annotated[
    str | None,
    Option(
        metavar="STUDY",
        help="The directory name and W&B group. [default: from a hash of the settings]",
    ),
]
Parallel = Annotated[
    int | None,
    Option(min=1, help="Maximum concurrent runs. [default: the cluster's capacity]"),
]
Device = Annotated[
    str | None,
    Option(
        metavar="cpu|cuda[:N]",
        help="The inference device. [default: a GPU, if there is one, for a pretrained base]",
    ),
]
Base = Annotated[
    str | None,
    Option(metavar="NAME|DIR", help="The base model's location. [default: as in training]"),
]
Seed = Annotated[int, Option(help="Random seed. The same seed gives the same image.")]
Candidates = Annotated[int, Option(help="Number of candidates to generate; OCR selects the best.")]
Read = Annotated[bool, Option("--read", help="Report the recognised text of each edit.")]
