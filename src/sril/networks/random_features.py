"""Fixed random ReLU features of a backbone's last three maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sril.networks.backbone import Backbone, as_grid, unit
from sril.networks.encoders import FinalEmbedding

_MAPS = 3
_CELLS_ACROSS = 4
_CELL_GAIN = 2


def _pooled(grid: Tensor) -> Tensor:
    """Adaptive average pooling as two products, since MPS has none for sides such as 7."""
    side = grid.shape[1]
    cell, place = (torch.arange(n, device=grid.device) for n in (_CELLS_ACROSS, side))
    starts, scaled = cell[:, None] * side, place * _CELLS_ACROSS
    covered = ((scaled + _CELLS_ACROSS > starts) & (scaled < starts + side)).float()
    shares = covered / covered.sum(1, keepdim=True)
    rows = (shares @ grid.float().flatten(2)).unflatten(2, (side, -1))
    return (shares @ rows).movedim(3, 1)


def _quadrants(cells: Tensor) -> Tensor:
    # On MPS, pooling a channels-last tensor gives wrong gradients.
    return F.avg_pool2d(cells.contiguous(), _CELLS_ACROSS // 2).flatten(1)


def cells_of(backbone: Backbone, maps: list[Tensor]) -> Tensor:
    """The last maps pooled to one small grid, as (sample, channel, row, column)."""
    patches = (backbone.by_position(each)[:, backbone.class_tokens :] for each in maps[-_MAPS:])
    return torch.cat([_pooled(as_grid(each)) for each in patches], 1)


class Cells(FinalEmbedding):
    def forward(self, images: Tensor) -> Tensor:
        return cells_of(self.backbone, self.backbone(images).maps).flatten(1)


class RandomFeatures(nn.Module):
    """`cell_share` of them read one cell at a time, and are averaged over the grid.

    The rest read 2 x 2 values of each channel. `patch_share` of those read every patch of four
    neighbouring cells, and are averaged too. The others read the layout.
    """

    centre: Tensor
    spread: Tensor
    of_layout: Tensor
    """(4 * channels, features), with the patches' columns last."""
    of_cell: Tensor

    def __init__(
        self,
        cell_share: float,
        cell_threshold: float,
        patch_share: float,
        kept_as: torch.dtype = torch.float32,
    ) -> None:
        """The projections are kept as `kept_as`, and applied in float32."""
        super().__init__()
        self.cell_share, self.cell_threshold = cell_share, cell_threshold
        self.patch_share = patch_share
        for name in ("centre", "spread"):
            self.register_buffer(name, torch.zeros(0))
        for name in ("of_layout", "of_cell"):
            self.register_buffer(name, torch.zeros(0, dtype=kept_as))

    def draw(self, examples: Tensor, count: int, random: torch.Generator) -> None:
        """`examples`, from `Cells`, give each channel's scale."""
        cells = examples.unflatten(1, (-1, _CELLS_ACROSS, _CELLS_ACROSS))
        spread, self.centre = torch.std_mean(cells, (0, 2, 3), keepdim=True)
        # A channel that these images leave flat must not be magnified without bound.
        self.spread = spread.clamp(min=0.05 * float(spread.mean()) + 1e-6)
        channels, by_cell = cells.shape[1], int(count * self.cell_share)
        kept_as = self.of_cell.dtype
        self.of_layout = torch.randn(4 * channels, count - by_cell, generator=random).to(kept_as)
        self.of_cell = torch.randn(channels, by_cell, generator=random).to(kept_as)

    def layout(self, cells: Tensor) -> Tensor:
        """The standardised mean of each quadrant."""
        return _quadrants(self._standardised(cells))

    def forward(self, cells: Tensor) -> Tensor:
        standardised, columns = self._standardised(cells), self.of_layout.shape[1]
        by_layout = columns - int(columns * self.patch_share)
        of_layout, of_cell = self.of_layout.float(), self.of_cell.float()
        features = [(unit(_quadrants(standardised)) @ of_layout[:, :by_layout]).relu()]
        if by_layout < columns:
            patches = F.unfold(standardised, 2)
            features.append(self._mean_excess(patches, of_layout[:, by_layout:]))
        return torch.cat([*features, self._mean_excess(standardised.flatten(2), of_cell)], 1)

    def _mean_excess(self, places: Tensor, projection: Tensor) -> Tensor:
        """`places` is (sample, value, place). The excess is over `cell_threshold`."""
        # Contiguous rows make one large product, three times as fast as one for each sample.
        each = unit(places.mT.contiguous()) @ projection
        return _CELL_GAIN * (each.clamp(min=self.cell_threshold).mean(1) - self.cell_threshold)

    def _standardised(self, cells: Tensor) -> Tensor:
        return (cells - self.centre) / self.spread


class RandomFeaturesThenEmbedding(FinalEmbedding):
    def __init__(self, backbone: Backbone, features: RandomFeatures) -> None:
        super().__init__(backbone)
        self.features = features

    def forward(self, images: Tensor) -> Tensor:
        embedding, maps = self.backbone(images)
        with torch.autocast(images.device.type, enabled=False):
            return torch.cat([self.features(cells_of(self.backbone, maps)), embedding.float()], 1)
