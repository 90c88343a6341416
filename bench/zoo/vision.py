"""Classification, segmentation, and detection with its post-processing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .architecture import Architecture, configured, register

IMAGES = {0: "batch", 2: "height", 3: "width"}
SHAPES = [(2, 3, 32, 64), (1, 3, 64, 32)]


def on_images(
    model: nn.Module,
    function: Callable[..., Any] = lambda model, images: model(images),
    shapes: Sequence[tuple[int, ...]] = tuple(SHAPES),
    axes: dict[int, str] = IMAGES,
) -> Architecture:
    data_sets = [{"images": torch.randn(shape)} for shape in shapes]
    return Architecture(model, function, data_sets, {"images": axes})


def from_timm(
    name: str, shapes: Sequence[tuple[int, ...]] = tuple(SHAPES), **settings: Any
) -> Architecture:
    import timm

    varies = shapes[0][2:] != shapes[1][2:]
    model = timm.create_model(name, num_classes=10, **settings)
    return on_images(model, shapes=shapes, axes=IMAGES if varies else {0: "batch"})


ODD = [(2, 3, 37, 50), (1, 3, 45, 33)]
TRANSFORMER = {"embed_dim": 32, "depth": 2, "num_heads": 2, "img_size": 32, "patch_size": 8}
SWIN = {"embed_dim": 16, "depths": (2, 1), "num_heads": (2, 4), "window_size": 4, "img_size": 32}
TIMM: dict[str, tuple[str, dict[str, Any]]] = {
    "resnet": ("test_resnet", {"shapes": ODD}),
    "efficientnet": ("test_efficientnet", {"shapes": ODD, "pad_type": "same"}),
    "convnext": ("test_convnext", {"shapes": [(2, 3, 64, 96), (1, 3, 32, 40)]}),
    "nfnet": ("test_nfnet", {"shapes": ODD}),
    "vit": ("vit_tiny_patch16_224", TRANSFORMER | {"shapes": [(2, 3, 32, 32), (3, 3, 32, 32)]}),
    "swin": ("swin_tiny_patch4_window7_224", SWIN | {"shapes": [(2, 3, 32, 32), (1, 3, 32, 32)]}),
}
for name, (source, settings) in TIMM.items():
    register(partial(from_timm, source, **settings), name)


@register
def shufflenet() -> Architecture:
    from torchvision.models import ShuffleNetV2

    return on_images(ShuffleNetV2([2, 2, 1], [8, 16, 32, 48, 64], num_classes=10))


@register
def densenet() -> Architecture:
    from torchvision.models import DenseNet

    return on_images(DenseNet(8, (3, 2), 16, bn_size=2, num_classes=10), shapes=ODD)


@register
def dinov2() -> Architecture:
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = configured("dinov2", image_size=40, patch_size=8, **sizes)
    return on_images(model, lambda model, images: model(images)[0])


# ---- Segmentation ----


@register
def segformer() -> Architecture:
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [16, 32], "strides": [4, 2]}
    stages |= {"patch_sizes": [7, 3], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    model = configured(
        "segformer",
        "AutoModelForSemanticSegmentation",
        num_encoder_blocks=2,
        decoder_hidden_size=16,
        **stages,
    )
    return on_images(model, lambda model, images: model(images).logits)


def small_backbone() -> Any:
    """Three stages of 8, 16 and 24 channels, named "0", "1" and "2"."""
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3, 2, 1), nn.BatchNorm2d(after), nn.ReLU())
        for before, after in [(3, 8), (8, 16), (16, 24)]
    ]
    return nn.Sequential(*stages)


@register
def deeplab() -> Architecture:
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation.deeplabv3 import ASPP, DeepLabV3

    backbone = IntermediateLayerGetter(small_backbone(), {"2": "out"})
    model = DeepLabV3(backbone, nn.Sequential(ASPP(24, [2, 4], 16), nn.Conv2d(16, 5, 1)))
    return on_images(model, lambda model, images: model(images)["out"], ODD)


# ---- Detection ----


def detector(kind: str, **settings: Any) -> Architecture:
    from torchvision.models import detection
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN

    backbone = BackboneWithFPN(small_backbone(), {"1": "0", "2": "1"}, [16, 24], 32)
    ratios = (1.0,) if kind == "FCOS" else (0.5, 2.0)
    anchors = AnchorGenerator(((8,), (16,), (32,)), (ratios,) * 3)
    settings["rpn_anchor_generator" if "RCNN" in kind else "anchor_generator"] = anchors
    model = getattr(detection, kind)(backbone, min_size=32, max_size=64, **settings)
    return on_images(
        model,
        lambda model, image: tuple(model([image])[0].values()),
        [(3, 40, 52), (3, 61, 35)],
        {1: "height", 2: "width"},
    )


def two_stages(masks: bool) -> Architecture:
    from torchvision.models.detection import faster_rcnn, mask_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    settings = {
        "rpn_post_nms_top_n_test": 12,
        "box_detections_per_img": 6,
        "box_roi_pool": MultiScaleRoIAlign(["0", "1"], 3, 2),
        "box_head": faster_rcnn.TwoMLPHead(32 * 9, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, 4),
    }
    if masks:
        settings["mask_roi_pool"] = MultiScaleRoIAlign(["0", "1"], 4, 2)
        settings["mask_head"] = mask_rcnn.MaskRCNNHeads(32, [8], 1)
        settings["mask_predictor"] = mask_rcnn.MaskRCNNPredictor(8, 8, 4)
    return detector("MaskRCNN" if masks else "FasterRCNN", **settings)


register(partial(two_stages, False), "faster_rcnn")
register(partial(two_stages, True), "mask_rcnn")
register(partial(detector, "RetinaNet", num_classes=3, detections_per_img=8), "retinanet")
register(partial(detector, "FCOS", num_classes=3, detections_per_img=8), "fcos")


def best_detections(model: nn.Module, images: Tensor) -> tuple[Tensor, ...]:
    """The scores, classes and corners of each image's three best queries."""
    found = model(images)
    scores, classes = found.logits.softmax(-1)[..., :-1].max(-1)
    scores, queries = scores.topk(3)
    centres, sizes = found.pred_boxes.gather(1, queries[..., None].expand(-1, -1, 4)).split(2, -1)
    return (
        scores,
        classes.gather(1, queries),
        torch.cat([centres - sizes / 2, centres + sizes / 2], -1),
    )


def set_detector(name: str, **settings: Any) -> Architecture:
    from transformers import ResNetConfig

    stages = {"hidden_sizes": [8, 16], "depths": [1, 1], "out_indices": [1, 2]}
    backbone = ResNetConfig(embedding_size=8, layer_type="basic", **stages)
    settings |= {"backbone_config": backbone, "d_model": 32, "num_queries": 6, "num_labels": 4}
    for side in ("encoder", "decoder"):
        settings |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    return on_images(configured(name, "AutoModelForObjectDetection", **settings), best_detections)


register(partial(set_detector, "detr"), "detr")
register(partial(set_detector, "deformable_detr", num_feature_levels=2), "deformable_detr")
