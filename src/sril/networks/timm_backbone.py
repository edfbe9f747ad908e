"""Any timm model as a backbone."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import timm
import torch
from timm.layers import Attention, Format, PatchEmbed
from timm.models import VisionTransformer
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from sril.errors import SrilError, first_line, unknown
from sril.networks.backbone import Backbone, BackboneSpec, Features, evenly_spaced
from sril.networks.weight_files import backbone_tensors

_DEFAULT_SIZE = 224
_VIT_FAMILIES = ("vision_transformer", "deit", "beit", "eva")
_VIT_SIZES = {"t": "tiny", "s": "small", "b": "base", "l": "large", "h": "huge", "g": "giant"}


class TimmBackbone(Backbone):
    """Hooks take the maps: `forward_intermediates` gives copies that no gradient reaches."""

    def __init__(self, spec: BackboneSpec, model: Any) -> None:
        super().__init__(spec)
        self.model = model
        self.class_tokens = getattr(model, "num_prefix_tokens", 0)
        self.is_plain_vit = _is_plain_vit(model)
        self.maps_are_channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"
        modules = dict(model.named_modules())
        layers = [layer["module"] for layer in getattr(model, "feature_info", [])]
        layers = [name for name in layers if name in modules]
        self.mapped_layers = [layers[index] for index in evenly_spaced(len(layers))]
        with torch.no_grad():
            probe = torch.zeros(1, 3, spec.image_size, spec.image_size)
            embedding, maps = self.eval().features(probe)
        self.width, self.map_width = embedding.shape[1], self.by_position(maps[-1]).shape[2]

    def features(self, normalised: Tensor) -> Features:
        maps: list[Tensor] = []

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            if isinstance(output, Tensor):
                maps.append(output)

        with ExitStack() as hooks:
            for name in self.mapped_layers:
                hooks.enter_context(self.model.get_submodule(name).register_forward_hook(keep))
            last = self.model.forward_features(normalised)
        return Features(self.model.forward_head(last, pre_logits=True), maps or [last])

    def residual_stages(self) -> list[nn.Module]:
        model = self.model
        if not isinstance(self.model, timm.models.ResNet):
            return []
        first = nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool, model.layer1)
        return [first, model.layer2, model.layer3, model.layer4]

    def transformer_blocks(self) -> list[nn.Module]:
        is_vit = self.is_plain_vit or _is_vit(self.spec.architecture)
        return list(self.model.blocks) if is_vit else []

    def input_tokens(self, normalised: Tensor) -> Tensor:
        model = self.model
        return model.norm_pre(model._pos_embed(model.patch_embed(normalised))).float()

    def class_position(self) -> Tensor:
        has_none = self.model.no_embed_class or self.model.pos_embed is None
        return self.mean.new_zeros(self.width) if has_none else self.model.pos_embed[0, 0]

    def output_norm(self, tokens: Tensor) -> Tensor:
        return self.model.fc_norm(self.model.norm(tokens))

    def allow_side(self, side: int) -> int:
        model, patches = self.model, getattr(self.model, "patch_embed", None)
        if self.residual_stages():
            return side
        if not isinstance(model, VisionTransformer) or type(patches) is not PatchEmbed:
            return self.spec.image_size
        # timm's `dynamic_img_size`, without a check of the size. Nothing changes at the spec's.
        model.dynamic_img_size, patches.img_size = True, None  # type: ignore[misc]
        patches.flatten, patches.output_fmt = False, Format.NHWC
        return max(side // patches.patch_size[0], 1) * patches.patch_size[0]

    def by_position(self, feature_map: Tensor) -> Tensor:
        if feature_map.ndim == 4 and self.maps_are_channels_last:
            return feature_map.flatten(1, 2)
        return super().by_position(feature_map)


def _is_plain_vit(model: Any) -> bool:
    if type(model) is not VisionTransformer or model.global_pool != "token":
        return False
    return all(type(block) is Block and _is_plain_attention(block.attn) for block in model.blocks)


def _is_plain_attention(attention: nn.Module) -> bool:
    """With no gate, and no normalisation inside it."""
    weighted = {name for name, layer in attention.named_children() if list(layer.parameters())}
    return type(attention) is Attention and weighted == {"qkv", "proj"}


def names_a_vit(name: str, weights: str | None) -> bool:
    return _is_vit(_name_and_file(name, weights)[0].partition(".")[0])


def _is_vit(architecture: str) -> bool:
    return timm.models.is_model_in_modules(architecture, _VIT_FAMILIES)


def rebuild_model(spec: BackboneSpec) -> nn.Module:
    """The architecture alone. Only timm's own names pass, so a model folder starts no download."""
    if spec.architecture not in timm.list_models():
        raise SrilError(f"this timm has no architecture {spec.architecture!r}; upgrade timm")
    return _create(spec.architecture, spec.image_size, pretrained=False)


def pretrained_model(
    name: str, weights: str | None, image_size: int | None
) -> tuple[BackboneSpec, nn.Module]:
    """From the model hub or a file. `name` is timm's, or a file that is named after one."""
    name, file = _name_and_file(name, weights)
    architecture = name.partition(".")[0]
    if architecture not in timm.list_models():
        raise unknown("backbone", name, timm.list_models(), _named_in_other_words(name))
    try:
        config: Any = timm.get_pretrained_cfg(name)
    except RuntimeError:
        raise unknown("backbone", name, timm.list_pretrained(f"{architecture}.*")) from None
    size = image_size or min(config.input_size[-1], _DEFAULT_SIZE)
    try:
        overlay = _strictly_from(file, name, size, config.classifier) if file else None
        model = _create(name, size, pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:  # The hub client, the file readers and timm each raise their own.
        source = f"from {file}" if file else "from the model hub (offline, give --weights FILE)"
        raise SrilError(f"cannot load {name} {source}: {first_line(error)}") from None
    model.pretrained_cfg.pop("state_dict", None)  # A second copy of the weights.
    spec = BackboneSpec(
        architecture=architecture, image_size=size, mean=config.mean, std=config.std
    )
    return spec, model


def _strictly_from(
    file: Path, name: str, size: int, heads: str | tuple[str, ...] | None
) -> dict[str, Any]:
    """Left to drop the head itself, timm would load any file at all and keep random weights."""
    head_prefixes = tuple(
        f"{head}." for head in ([heads] if isinstance(heads, str) else heads or ())
    )
    with torch.device("meta"):
        expected = _create(name, size, pretrained=False).state_dict().keys()
    state = backbone_tensors(file, expected)
    body = {key: value for key, value in state.items() if not key.startswith(head_prefixes)}
    return {"state_dict": body, "num_classes": 0, "label_offset": 0, "custom_load": False}


def _named_in_other_words(name: str) -> list[str]:
    """timm's plainest architectures that hold every word of another hub's name for one."""
    name = name.casefold().rpartition("/")[2]
    name = re.sub(r"vit[-_]?([tsblhg])(?![a-z])", lambda vit: f"vit_{_VIT_SIZES[vit[1]]}", name)

    def words(text: str) -> set[str]:
        return set(re.findall(r"[a-z]+|\d+", text))

    wanted = words(name)
    found = [known for known in timm.list_models() if wanted and wanted <= words(known)]
    return sorted(found, key=len)[:3]


def _name_and_file(name: str, weights: str | None) -> tuple[str, Path | None]:
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")
    given = Path(weights or name).expanduser()
    if not weights and not given.is_file() and not (given / "config.json").is_file():
        return name, None
    file = given / "model.safetensors" if given.is_dir() else given
    if not file.is_file():
        raise SrilError(f"the weights file {file} does not exist")
    if weights:
        return name, file
    if timm.is_model(file.stem):
        return file.stem, file
    try:
        config = json.loads(file.with_name("config.json").read_bytes())
        tag = config.get("pretrained_cfg", {}).get("tag")
        return config["architecture"] + (f".{tag}" if tag else ""), file
    except OSError, ValueError, KeyError:
        raise SrilError(
            f"cannot tell the architecture of {file}; give --backbone NAME --weights FILE"
        ) from None


def _create(name: str, size: int, **options: Any) -> Any:
    # Models with position embeddings are built for one size, and the others refuse the option.
    if timm.get_pretrained_cfg_value(name, "fixed_input_size"):
        options["img_size"] = size
    return timm.create_model(name, num_classes=0, **options)
