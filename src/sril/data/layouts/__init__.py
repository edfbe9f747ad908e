"""Working out how a folder holds its labels. `learn`, `evaluate` and `run` all come here."""

from collections.abc import Callable

from sril.data.folders import Folder
from sril.data.layouts import class_folders, label_files, levels, split_folders
from sril.data.layouts.request import Request, level_option
from sril.data.layouts.split_lists import apply_split_lists
from sril.data.listing import Listing, NoLabelsError
from sril.errors import SrilError

__all__ = ["Request", "read_at_level", "read_folder"]

_IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
_CONTAINERS = (*_IMAGE_FOLDERS, "photos", "pictures", "data", "upload", "uploads")
_ANNOTATION_FOLDERS = ("labels", "labeltxt", "annotations", "masks")


def read_folder(folder: Folder, request: Request) -> Listing:
    """The first recogniser to answer decides. If it finds no labels, a label file may have them."""
    try:
        listing = next(filter(None, (recognise(folder, request) for recognise in _RECOGNISERS)))
    except NoLabelsError:
        if from_file := label_files.read(folder, request):
            return from_file
        raise
    if not listing.by_folder:
        return listing
    return apply_split_lists(folder, label_files.reconcile(folder, listing, request), request)


def read_at_level(folder: Folder, level: int, request: Request) -> Listing:
    """The classes are the folders at `level`. Only the splits above that level are recognised."""
    if isinstance(level, bool) or not isinstance(level, int) or level < 1:
        raise SrilError(f"the class level must be a whole number from 1, not {level!r}")
    parents, split = levels.descend(folder, level, request)
    listing = class_folders.read(parents, request, split, as_they_are=True)
    above: Folder | None = parents[0]
    while above:
        listing, above = apply_split_lists(above, listing, request), above.parent
    return listing


def _annotated_images(folder: Folder, request: Request) -> None:
    """Refuses `images/` beside `labels/`, as detection and segmentation tools export them."""
    names = {each.name.casefold(): each for each in folder.subfolders}
    images = next((names[name] for name in _IMAGE_FOLDERS if name in names), None)
    notes = next((names[name] for name in _ANNOTATION_FOLDERS if name in names), None)
    if not (images and notes) or request.knows(images):
        return
    parts = split_folders.find(images, request) or [images]
    if not any(part.photo_folders for part in parts):
        raise NoLabelsError(
            f"{folder} has {images.name}/ beside {notes.name}/, as data for detection or "
            "segmentation has; a classifier needs one label for each whole photo, "
            "from class folders or a CSV file"
        )


def _splits(folder: Folder, request: Request) -> Listing | None:
    """`train/` beside `test/`."""
    return split_folders.read(folder, request, read_folder)


def _lone_folder(folder: Folder, request: Request) -> Listing | None:
    """One subfolder: a wrapping, as unzipping leaves, or a single class."""
    if len(folder.photo_folders) != 1 or request.knows(only := folder.photo_folders[0]):
        return None
    if not only.photos:
        return read_folder(only, request)
    if from_file := label_files.read_if_named_so(only, request):
        return from_file
    if len(only.photo_folders) > 1:
        raise SrilError(
            f"{only} holds both photos and folders of photos, so it may be one class or several; "
            f"choose {level_option(only.level)} for one, or {level_option(only.level + 1)}"
        )
    if only.name.casefold() in _CONTAINERS or split_folders.is_inside_a_namesake(only):
        if from_file := label_files.read(only, request):
            return from_file
        raise class_folders.no_labels(only)
    from_file = label_files.read_if_named_so(folder, request)
    lists_its_photos = from_file and any(p.parent == only.place for p, _ in from_file.photos)
    return from_file if lists_its_photos else None


def _class_folders(folder: Folder, request: Request) -> Listing:
    """A folder for each class, perhaps below folders of dates."""
    parents, split = levels.descend(folder, None, request)
    return class_folders.read(parents, request, split)


_RECOGNISERS: tuple[Callable[[Folder, Request], Listing | None], ...] = (
    _annotated_images,
    _splits,
    _lone_folder,
    _class_folders,
)
