"""What every recogniser is asked, and the wording that they share."""

from collections.abc import Collection
from dataclasses import dataclass

from sril.data.folders import Folder
from sril.data.names import tidy_name
from sril.data.splits import Split


@dataclass(frozen=True)
class Request:
    split: Split
    known_classes: Collection[str] = ()

    def knows(self, folder: Folder) -> bool:
        return tidy_name(folder.name) in self.known_classes


def level_option(level: int) -> str:
    return f"--class-level {level} (class_level={level})"
