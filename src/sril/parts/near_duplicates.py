"""Grouping photos that are nearly the same, so that none is measured against its own twin."""

import math
from bisect import bisect

import numpy as np
import torch
from torch import Tensor

from sril.data.images import rows_by_class
from sril.networks.backbone import unit

FOLDS = 5
ALWAYS_FITTED = -1
MOST_CLUSTERED = 1000
_ENOUGH_TO_VALIDATE = 4000
_ENOUGH_OF_A_CLASS = 10
_LARGEST_HELD_SHARE = 0.85
# Photos are one shot if they are closer than either share of the typical distance between photos.
SAME_SHOT = 0.1
_SHARE_OF_CLASS = 0.3


def typical_distance(embeddings: Tensor) -> float:
    """The root mean square distance between two photos, from an even sample of them."""
    directions = unit(embeddings[:: math.ceil(len(embeddings) / MOST_CLUSTERED)].float())
    return float((2 * directions.var(0, correction=0).sum()).sqrt())


def similar_groups(embeddings: Tensor, typical: float, group_size: int) -> list[np.ndarray]:
    """One class's rows as groups of about `group_size`, in order of their first row.

    Another angle on the same scene is no fair test either, and no threshold finds those for every
    backbone. So beyond joining the same shot, Ward's clustering joins the closest photos there are.
    """
    from scipy.cluster.hierarchy import fcluster, linkage

    sample = unit(embeddings[:MOST_CLUSTERED].float())
    groups = np.zeros(len(sample), np.int64)
    if len(sample) > 1:
        same_shot = max(SAME_SHOT * typical, _SHARE_OF_CLASS * typical_distance(sample))
        groups = fcluster(linkage(torch.pdist(sample).numpy()), same_shot, "distance") - 1
    shots, wanted = int(groups.max()) + 1, max(FOLDS, len(sample) // group_size)
    if shots > wanted:
        sums = torch.zeros(shots, sample.shape[1]).index_add_(
            0, torch.tensor(groups).long(), sample
        )
        tree = linkage(torch.pdist(unit(sums)).numpy(), "ward")
        groups = fcluster(tree, wanted, "maxclust")[groups]
    rest = embeddings[MOST_CLUSTERED:].split(MOST_CLUSTERED)
    nearest = torch.cat([(rows.float() @ sample.T).argmax(1) for rows in rest]).numpy()
    members = rows_by_class(np.concatenate([groups, groups[nearest]])).values()
    return sorted(members, key=lambda rows: rows[0])


def group_numbers(embeddings: Tensor, typical: float, group_size: int) -> np.ndarray:
    """The number of each row's group among `similar_groups`."""
    numbers = np.zeros(len(embeddings), np.int64)
    for number, group in enumerate(similar_groups(embeddings, typical, group_size)):
        numbers[group] = number
    return numbers


def groups_within_classes(
    embeddings: Tensor, labels: np.ndarray, group_size: int = FOLDS
) -> np.ndarray:
    """The number of each row's group within its class."""
    groups, typical = np.zeros(len(labels), np.int64), typical_distance(embeddings)
    for rows in rows_by_class(labels).values():
        groups[rows] = group_numbers(embeddings[rows], typical, group_size)
    return groups


def assign_folds(
    groups: np.ndarray, labels: np.ndarray, keys: np.ndarray, every_photo: bool = False
) -> np.ndarray:
    """Each photo's fold, given its group's number within its class.

    A group that is all or nearly all of its class is always fitted: what is left may be one stray.
    Unless `every_photo`, so is such a stray, which says nothing of its class, and so are most
    groups of large classes once there are photos enough, which keeps the cost level.
    """
    folds, quota = np.full(len(labels), ALWAYS_FITTED), _quota(np.bincount(labels))
    for rows in rows_by_class(labels).values():
        members = list(rows_by_class(groups[rows]).values())
        members = [group for group in members if len(group) <= _LARGEST_HELD_SHARE * len(rows)]
        if len(members) < 2 and not every_photo:
            continue
        if len(rows) > quota and not every_photo:
            members.sort(key=lambda group: len(group) > quota)
            members = members[: np.searchsorted(np.cumsum(list(map(len, members))), quota) + 1]
        # Starting from a hash spreads the classes' largest groups over the folds.
        start, sizes = int(keys[rows[0], -1]), np.zeros(FOLDS, np.int64)
        for group in sorted(members, key=len, reverse=True):
            emptiest = int(sizes.argmin())
            sizes[emptiest] += len(group)
            folds[rows[group]] = (start + emptiest) % FOLDS
    return folds


def _quota(class_sizes: np.ndarray) -> int:
    """The most photos to measure in a class, so that all classes together give about enough."""
    quotas = range(_ENOUGH_OF_A_CLASS, _ENOUGH_TO_VALIDATE)
    too_many = bisect(
        quotas, _ENOUGH_TO_VALIDATE, key=lambda most: class_sizes.clip(max=most).sum()
    )
    return quotas[max(too_many - 1, 0)]
