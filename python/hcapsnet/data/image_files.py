"""Find image files: under a folder, or by the names that a manifest gives them."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from hcapsnet.errors import UsageError, notice
from hcapsnet.formatting import counted, some_of
from hcapsnet.tables.names import IMAGE_NAME

_SYSTEM_FILES = frozenset(["__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"])
# Not TIFF: cameras' raw files are TIFFs, of which Pillow reads only the thumbnail.
_KNOWN_BY_CONTENT = ("JPEG", "PNG", "GIF", "WEBP", "AVIF")


def list_files(folder: Path, by_name_alone: bool = False) -> tuple[list[Path], list[Path]]:
    """The images under a folder in order of name, and its other files. Hidden files are in neither."""
    images: list[Path] = []
    others: list[Path] = []
    for path in _walk(folder):
        is_image = IMAGE_NAME.fullmatch(path.name) or (not by_name_alone and _holds_an_image(path))
        (images if is_image else others).append(path)
    return images, others


def ignored_files(files: Sequence[Path]) -> tuple[str, ...]:
    """A line that counts the files, if there are any."""
    names = [file.name for file in files]
    return (f"{counted(len(names), 'file')} in no known image format: {some_of(names)}",) if names else ()


def find_images(paths: Iterable[str | os.PathLike[str]]) -> list[Path]:
    """The given files, and the images anywhere under the given folders. A notice counts the other files."""
    found = []
    for path in map(Path, paths):
        if not path.exists():
            raise UsageError(f"{path} does not exist")
        images, others = list_files(path) if path.is_dir() else ([path], [])
        if not images:
            raise UsageError(f"{path} holds no images")
        for line in ignored_files(others):
            notice(f"Skipped {line}")
        found += images
    return found


def _walk(folder: Path, _inside: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Through links, but not round loops of them."""
    if (real := folder.resolve()) in _inside:
        return
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise UsageError(f"cannot read the folder {folder}: {error.strerror}") from error
    for entry in entries:
        if not entry.name.startswith(".") and entry.name not in _SYSTEM_FILES:
            path = folder / entry.name
            yield from _walk(path, _inside | {real}) if entry.is_dir() else [path]


def _holds_an_image(path: Path) -> bool:
    if path.is_file():  # Opening a pipe would wait for ever.
        with suppress(Exception), Image.open(path, formats=_KNOWN_BY_CONTENT):
            return True
    return False


class FileFinder:
    """Finds files whose written names lack the extension, or differ in case or in how accents are stored."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._folders: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str) -> list[Path]:
        """The file of exactly this name, or else all that it could mean."""
        if os.path.isfile(exact := self.root / name):
            return [exact]
        *folders, last = Path(name).parts or [""]
        places = [self.root]
        for part in folders:
            places = [
                found
                for place in places
                for found in ([place / part] if os.path.isdir(place / part) else self._like(place, part))
            ]
        files = [found for place in places for found in self._like(place, last) if os.path.isfile(found)]
        return [file for file in files if last in (file.name, file.stem)] or files

    def find_anywhere(self, names: Iterable[str]) -> dict[str, list[Path]]:
        """For each bare name, the images of that name in any folder under the root."""
        index = defaultdict(list)
        for path in list_files(self.root, by_name_alone=True)[0] if self.root.is_dir() else ():
            for key in (path.name, path.stem):
                index[_folded(key)].append(path)
        return {name: index[_folded(name)] for name in names}

    def _like(self, folder: Path, name: str) -> list[Path]:
        if folder not in self._folders:
            index = self._folders.setdefault(folder, defaultdict(list))
            with suppress(OSError, ValueError):  # A folder that is not there holds no match.
                for entry in sorted(os.listdir(folder)):
                    index[_folded(entry)].append(entry)
                    if IMAGE_NAME.fullmatch(entry):
                        index[_folded(os.path.splitext(entry)[0])].append(entry)
        return [folder / entry for entry in self._folders[folder].get(_folded(name), ())]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).lower()
