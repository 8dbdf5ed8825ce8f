"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def listed(text: str | None) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in (text or "").split(",") if part.strip()))


def text(help: str, metavar: str = "COLUMN") -> Any:
    return Option(help=help, metavar=metavar)


Sheet = Annotated[str | None, text("The workbook's sheet. Default: the one with these columns.", "NAME")]
Encoding = Annotated[str | None, text("Of a text file. Default: UTF-8.", "NAME")]
Decimal = Annotated[str | None, text("The decimal mark, where the cells leave it open.", ".|,")]
Run = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Data = Annotated[Path | None, Option(help="The folder that holds the data sets' downloads. Default: $EXCAVATE_DATA.")]
Device = Annotated[str | None, text("auto (default), cpu, cuda or cuda:N.", "NAME")]
Seed = Annotated[int, Option(help="Governs every random choice.")]
Out = Annotated[Path | None, Option(help="The folder for the results. Default: a new one under runs/.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace earlier results in --out.")]
ImageColumn = Annotated[str | None, text("Image paths, relative to the table.")]
TextColumn = Annotated[str | None, text("Texts.")]
SplitColumn = Annotated[str | None, text("train, validation or test. Default: a stratified split.")]
GroupColumn = Annotated[str | None, text("Rows that share a value stay on one side of the split.")]
Categories = Annotated[str | None, text("Columns in which each spelling is a category of its own.", "A,B")]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help="Any other setting of the method; repeatable.")
]
Config = Annotated[Path | None, Option(help="A TOML file of these options. Flags win over it.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in --out that was cut short.")]
