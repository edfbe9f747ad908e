"""From a backbone's name, or its saved description, to the network."""

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from sril.errors import SrilError, first_line
from sril.networks.backbone import Backbone, BackboneSpec
from sril.networks.cifar_resnet import BLOCKS_PER_STAGE, CIFAR_MEAN, CIFAR_STD, CifarResNet
from sril.networks.own_backbone import OwnBackbone, is_own
from sril.networks.staged import ConvNet, PodnetResNet18, SmallImageResNet18
from sril.networks.vit import DINOV2_SHAPES, PATCH, DinoV2, TinyVit, resampled_positions

DEFAULT_VIT = "vit_small_patch14_dinov2.lvd142m"
_DEFAULT_SIZE = 224
_DEFAULT_ARCHITECTURE = DEFAULT_VIT.partition(".")[0]
_FOR_CIFAR = {"image_size": 32, "mean": CIFAR_MEAN, "std": CIFAR_STD}
_FOR_IMAGENET = {"image_size": 224, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_FROM_SCRATCH: dict[str, type[Backbone]] = {
    **dict.fromkeys(BLOCKS_PER_STAGE, CifarResNet),
    "resnet18-cifar": SmallImageResNet18,
    "resnet18-podnet": PodnetResNet18,
    "convnet3": ConvNet,
    "vit3": TinyVit,
}


def is_pretrained(name: str) -> bool:
    return name not in _FROM_SCRATCH and not is_own(name)


def is_vit(name: str, weights: str | None = None) -> bool:
    if name == DEFAULT_VIT or not is_pretrained(name):
        return name == DEFAULT_VIT
    from sril.networks.timm_backbone import names_a_vit

    return names_a_vit(name, weights)


def new_backbone(name: str, weights: str | None, image_size: int | None) -> Backbone:
    if is_own(name):
        if weights or not image_size:
            raise SrilError("a backbone of your own needs an image_size, and loads its own weights")
        as_given = {"mean": (0, 0, 0), "std": (1, 1, 1), "image_size": image_size}
        return OwnBackbone(BackboneSpec.parse({"architecture": name, **as_given}))
    if not is_pretrained(name):
        if weights:
            raise SrilError(f"{name} is trained from scratch, so it takes no weights file")
        usual = _FOR_IMAGENET if _FROM_SCRATCH[name] is PodnetResNet18 else _FOR_CIFAR
        size = image_size or usual["image_size"]
        return empty_backbone(
            BackboneSpec.parse({**usual, "architecture": name, "image_size": size})
        )
    from sril.networks.timm_backbone import TimmBackbone, pretrained_model

    spec, model = pretrained_model(name, weights, image_size)
    if spec.architecture not in DINOV2_SHAPES:
        try:
            return TimmBackbone(spec, model)
        except (RuntimeError, AssertionError) as error:
            problem = f"{name} does not run at image_size = {spec.image_size}"
            raise SrilError(f"{problem}: {first_line(error)}") from None
    if spec.image_size < PATCH:
        raise SrilError(f"{name} needs an image_size of at least {PATCH}")
    return _dinov2(spec, model.state_dict())


def photo_backbone(name: str, weights: str | None, image_size: int | None) -> Backbone:
    """As `new_backbone`, with DINOv2-S allowed int8. A benchmark run does without that."""
    size = image_size or _DEFAULT_SIZE
    is_default = name == DEFAULT_VIT and not weights and size >= PATCH
    backbone = _downloaded_default(size) if is_default else None
    backbone = backbone or new_backbone(name, weights, image_size)
    if backbone.spec.architecture == _DEFAULT_ARCHITECTURE:
        backbone.spec = backbone.spec.model_copy(update={"int8": True})
    return backbone


def _downloaded_default(size: int) -> Backbone | None:
    """The default backbone if timm has fetched it before, without the wait for timm's import."""
    from huggingface_hub import try_to_load_from_cache

    file = try_to_load_from_cache(f"timm/{DEFAULT_VIT}", "model.safetensors")
    if not isinstance(file, str):
        return None
    try:
        state = {name: tensor.clone() for name, tensor in load_file(file).items()}
    except SafetensorError:
        return None  # timm's loader reports it.
    state["pos_embed"] = resampled_positions(state["pos_embed"], size)
    choices = {"architecture": _DEFAULT_ARCHITECTURE, "image_size": size}
    return _dinov2(BackboneSpec.parse(_FOR_IMAGENET | choices), state)


def _dinov2(spec: BackboneSpec, state: dict[str, torch.Tensor]) -> Backbone:
    backbone = empty_backbone(spec)
    backbone.load_state_dict({**state, "mean": backbone.mean, "std": backbone.std}, assign=True)
    return backbone


def empty_backbone(spec: BackboneSpec) -> Backbone:
    """The architecture, for saved tensors to be put into."""
    if is_own(spec.architecture):
        return OwnBackbone(spec)
    if not is_pretrained(spec.architecture):
        return _FROM_SCRATCH[spec.architecture](spec)
    if spec.architecture in DINOV2_SHAPES:
        with torch.device("meta"):
            return DinoV2(spec)
    from sril.networks.timm_backbone import TimmBackbone, rebuild_model

    return TimmBackbone(spec, rebuild_model(spec))
