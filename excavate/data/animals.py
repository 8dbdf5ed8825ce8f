"""The paper's two tasks on photographs: CUB-200-2011 (Appendix C.3) and Animals with Attributes 2 (C.4)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from ..errors import InputError
from .task import Split, Task

_CUB_ADVICE = (
    "Unpack CUB_200_2011.tgz from https://data.caltech.edu/records/65de6-vp158 into DIR, and pass --data DIR. "
    "Expected: DIR/attributes.txt, and in DIR/CUB_200_2011 images/SPECIES/*.jpg, attributes/, images.txt, "
    "classes.txt, image_class_labels.txt and train_test_split.txt."
)
_AWA_ADVICE = (
    "Unpack AwA2-data.zip from https://cvml.ista.ac.at/AwA2/ into DIR, and pass --data DIR. Expected in "
    "DIR/Animals_with_Attributes2: JPEGImages/SPECIES/*.jpg, classes.txt, predicates.txt and "
    "predicate-matrix-binary.txt."
)
# All numbers count from 0, in the order of the publishers' lists.
_CUB_SPECIES = (140, 139, 38, 187, 167, 147, 25, 16, 119, 101, 184, 186, 90, 159, 17, 142, 154, 80, 131, 100)
_AWA_SPECIES = (41, 5, 45, 6, 12, 28, 1, 48, 43, 30)
# fmt: off
_CUB_ATTRIBUTES = (  # the 112 that Koh et al. (2020) keep
    1, 4, 6, 7, 10, 14, 15, 20, 21, 23, 25, 29, 30, 35, 36, 38, 40, 44, 45, 50, 51, 53, 54, 56, 57, 59, 63, 64, 69, 70,
    72, 75, 80, 84, 90, 91, 93, 99, 101, 106, 110, 111, 116, 117, 119, 125, 126, 131, 132, 134, 145, 149, 151, 152, 153,
    157, 158, 163, 164, 168, 172, 178, 179, 181, 183, 187, 188, 193, 194, 196, 198, 202, 203, 208, 209, 211, 212, 213,
    218, 220, 221, 225, 235, 236, 238, 239, 240, 242, 243, 244, 249, 253, 254, 259, 260, 262, 268, 274, 277, 283, 289,
    292, 293, 294, 298, 299, 304, 305, 308, 309, 310, 311,
)
_PARTS = (
    "wing", "upperparts", "underparts", "back", "upper_tail", "breast", "throat", "forehead", "under_tail", "nape",
    "belly", "primary", "leg", "bill", "crown",
)
# fmt: on
_SHADES = {"light": ("white", "yellow", "blue", "buff"), "dark": ("grey", "black", "brown")}
_AWA_VISUAL, _AWA_PROVIDED = (*range(33), 43, 44, 45), 5
_NOT_VISIBLE = 1  # among CUB's certainties


def _root(data: Path | None, name: str, advice: str) -> Path:
    if data is None:
        raise InputError(f"This task needs --data or EXCAVATE_DATA. {advice}")
    return data if data.name == name and not (data / name).is_dir() else data / name


@contextmanager
def _reading(root: Path, advice: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"Cannot read the data set in {root}: {error} {advice}") from error


def _listed(path: Path) -> list[str]:
    """The values of a file whose lines are a number, counting from 1, and a value."""
    lines = dict(line.split(maxsplit=1) for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip())
    if lines.keys() != {str(number + 1) for number in range(len(lines))}:
        raise ValueError(f"{path.name} does not number its lines from 1 without a gap.")
    return [lines[str(number + 1)].strip() for number in range(len(lines))]


def _species(wanted: Sequence[int], present: set[int], folder: Path, advice: str) -> tuple[list[int], list[str]]:
    """The paper's species or, with a note, all that are on disk."""
    if present >= set(wanted):
        return list(wanted), []
    if len(present) < 2:
        raise InputError(f"{folder} has photographs of {len(present)} species, and a task needs two. {advice}")
    note = (
        f"A subset: only {len(present & set(wanted))} of the paper's {len(wanted)} species are on disk, so the task "
        f"runs on the {len(present)} that are."
    )
    return sorted(present), [note]


def _cub_class_attributes(root: Path, species: np.ndarray, for_training: np.ndarray) -> np.ndarray:
    """``[species, attributes]``: by the majority of the training images in which the part is visible."""
    per_image = root / "attributes" / "image_attribute_labels.txt"
    if not per_image.exists():
        return np.loadtxt(root / "attributes" / "class_attribute_labels_continuous.txt") >= 50
    image, attribute, present, certainty = np.loadtxt(per_image, int, usecols=range(4), unpack=True)
    counted = for_training[image - 1] & ((present == 1) | (certainty != _NOT_VISIBLE))
    votes = np.zeros((species.max() + 1, attribute.max(), 2), int)
    np.add.at(votes, (species[image - 1], attribute - 1, present), counted)
    return votes[..., 1] >= votes[..., 0].clip(min=1)


def cub_task(data: Path | None, _: np.random.Generator) -> Task:
    """The label is the species. Provided: whether each of 15 parts is light, and whether it is dark."""
    root = _root(data, "CUB_200_2011", _CUB_ADVICE)
    with _reading(root, _CUB_ADVICE):
        paths = [root / "images" / name for name in _listed(root / "images.txt")]
        species = np.array(_listed(root / "image_class_labels.txt"), int) - 1
        for_training = np.array(_listed(root / "train_test_split.txt")) == "1"
        places = [folder / "attributes.txt" for folder in (root.parent, root, root / "attributes")]
        attributes = np.array(_listed(next(filter(Path.exists, places), places[0])))[list(_CUB_ATTRIBUTES)].tolist()
        bank = _cub_class_attributes(root, species, for_training)[:, _CUB_ATTRIBUTES][species]
        on_disk = np.array([path.is_file() for path in paths])
        chosen, notes = _species(_CUB_SPECIES, set(species[on_disk].tolist()), root / "images", _CUB_ADVICE)
        y = np.array([name.partition(".")[2] for name in _listed(root / "classes.txt")])[species]
    shades = {
        f"{shade} {part}": bank[:, np.isin(attributes, [f"has_{part}_color::{colour}" for colour in colours])].any(1)
        for part in _PARTS
        for shade, colours in _SHADES.items()
    }
    whole = Split(paths, y, np.stack(list(shades.values()), 1).astype(np.float32), bank.astype(np.float32))
    used = np.isin(species, chosen)
    if absent := int((used & ~on_disk).sum()):
        notes.append(f"A subset: {absent} of these species' {used.sum()} photographs are not on disk.")
    train, test = (whole.take(np.flatnonzero(used & on_disk & (for_training == side))) for side in (True, False))
    return Task(train, None, test, list(shades), attributes, notes=notes)


def awa_task(data: Path | None, random: np.random.Generator) -> Task:
    """The label is the species. Provided: five colours."""
    root = _root(data, "Animals_with_Attributes2", _AWA_ADVICE)
    with _reading(root, _AWA_ADVICE):
        names = _listed(root / "classes.txt")
        attributes = np.array(_listed(root / "predicates.txt"))[list(_AWA_VISUAL)].tolist()
        photos = [sorted((root / "JPEGImages" / name).glob("[!.]*.[jJ][pP]*[gG]")) for name in names]
        present = {number for number, paths in enumerate(photos) if paths}
        chosen, notes = _species(_AWA_SPECIES, present, root / "JPEGImages", _AWA_ADVICE)
        species = np.repeat(chosen, [len(photos[number]) for number in chosen])
        bank = np.loadtxt(root / "predicate-matrix-binary.txt", np.float32)[:, _AWA_VISUAL][species]
    paths = [path for number in chosen for path in photos[number]]
    train, validation, test = Split(paths, np.array(names)[species], bank[:, :_AWA_PROVIDED], bank).cut(
        (0.64, 0.8), random
    )
    return Task(train, validation, test, attributes[:_AWA_PROVIDED], attributes, notes=notes)
