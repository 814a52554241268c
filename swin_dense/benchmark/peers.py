"""What a user would otherwise train: a U-Net, or torchvision's Faster or Mask R-CNN, on an ImageNet ResNet-18.

Both take an ordinary recipe: AdamW with warm-up and cosine decay, flips and varied scales. Like our side, they
compute in bf16 where the device has instructions for it.
"""

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.models.detection import FasterRCNN, MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from swin_dense.benchmark.timing import clock
from swin_dense.data.images import read_image
from swin_dense.data.spec import DatasetSpec, Sample, ignore_index
from swin_dense.det.metric import DetectionMetric
from swin_dense.engine.metric import Scores
from swin_dense.inference.result import Result
from swin_dense.ops.modes import has_native_bf16
from swin_dense.rle import decode_crop, encode_crop, resized_rle
from swin_dense.seg.metric import SemanticMetric
from swin_dense.weights.layouts import Weights

RESNET = 'hf://timm/resnet18.tv_in1k'  # torchvision's weights, which both libraries start from by default

_LONGEST_SIDE = 768  # Larger images are shrunk once and kept, so that the time goes into learning.
_KEPT_IMAGES = 1000
_WARM_UP = 0.05  # of the time
_MEAN, _STD = np.float32([123.675, 116.28, 103.53]), np.float32([58.395, 57.12, 57.375])  # type: ignore[arg-type]


class Peer:
    name: str
    network: nn.Module
    batch: int
    rate: float

    def __init__(self, spec: DatasetSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        self.example = lru_cache(_KEPT_IMAGES)(lambda index: self.read(spec.splits['train'][index]))

    def read(self, sample: Sample) -> Any:
        raise NotImplementedError

    def loss(self, examples: Sequence[Any]) -> Tensor:
        raise NotImplementedError

    def score(self) -> Scores:
        """By our metrics, on the validation images at their own size."""
        raise NotImplementedError

    def fit(self, seconds: float) -> int:
        """Train with a schedule that follows the clock, and return the number of steps."""
        weights = [weight for weight in self.network.to(self.device).train().parameters() if weight.requires_grad]
        optimiser = torch.optim.AdamW(weights, self.rate, weight_decay=0.05, fused=True)
        order, started, steps = self._shuffled(), clock(), 0
        while (done := (clock() - started) / seconds) < 1:
            factor = min(1, 0.01 + done / _WARM_UP) * (1 + math.cos(math.pi * done)) / 2
            optimiser.param_groups[0]['lr'] = self.rate * factor
            optimiser.zero_grad()
            self.loss([self.example(next(order)) for _ in range(self.batch)]).backward()
            if nn.utils.clip_grad_norm_(weights, 10).isfinite():
                optimiser.step()
            steps += 1
        self.network.eval()
        return steps

    def mix_precision(self, *parts: nn.Module) -> None:
        """Their outputs return to float32, since torchvision would otherwise round the boxes to bf16 too."""
        for part in parts if has_native_bf16(self.device) else ():
            part.forward = torch.autocast(self.device.type, torch.bfloat16)(part.forward)  # type: ignore[method-assign]
            part.register_forward_hook(lambda _, __, outputs: tree_map_only(Tensor, Tensor.float, outputs))

    def _shuffled(self) -> Iterator[int]:
        count = len(self.spec.splits['train'])
        while True:
            yield from random.sample(range(count), count)


class UNet(Peer):
    """segmentation-models-pytorch's, on crops, with cross-entropy plus Dice."""

    name, batch, rate, crop = 'U-Net', 4, 5e-4, 256

    def __init__(self, spec: DatasetSpec, device: torch.device, resnet: Weights) -> None:
        import segmentation_models_pytorch as smp

        super().__init__(spec, device)
        network = smp.Unet('resnet18', encoder_weights=None, classes=len(spec.classes))
        network.encoder.load_state_dict(dict(resnet))
        self.network, self.ignored = network.to(memory_format=torch.channels_last), ignore_index(len(spec.classes))
        self.mix_precision(network)
        self.dice = smp.losses.DiceLoss('multiclass', ignore_index=self.ignored)

    def read(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        image = _shrunk(sample)
        return image, cv2.resize(self._truth(sample), image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)

    def loss(self, examples: Sequence[Any]) -> Tensor:
        images, labels = map(np.stack, zip(*(self._augment(*example) for example in examples), strict=True))
        logits, truth = self._logits(images), torch.from_numpy(labels.astype(np.int64)).to(self.device)
        return F.cross_entropy(logits, truth, ignore_index=self.ignored) + self.dice(logits.contiguous(), truth)

    @torch.no_grad()
    def score(self) -> Scores:
        metric, samples, records = SemanticMetric(self.spec.classes), self.spec.splits['val'], []
        for sample in samples:
            image, truth = _shrunk(sample), self._truth(sample)
            height, width = image.shape[:2]
            padded = np.pad(image, [(0, -height % 32), (0, -width % 32), (0, 0)], 'reflect')
            logits = F.interpolate(self._logits(padded[None])[..., :height, :width], truth.shape, mode='bilinear')
            records.append(metric.record(truth, logits[0].argmax(0).cpu().numpy()))
        return metric.score(samples, records)

    def _augment(self, image: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        zoom, size = random.uniform(0.8, 1.25), (self.crop, self.crop)
        top, left = (random.uniform(0, zoom * side - self.crop) for side in labels.shape)
        flipped = random.random() < 0.5
        matrix = np.array([[-zoom, 0, self.crop - 1 + left] if flipped else [zoom, 0, -left], [0, zoom, -top]])
        labels = cv2.warpAffine(labels, matrix, size, flags=cv2.INTER_NEAREST, borderValue=self.ignored)
        return cv2.warpAffine(image, matrix, size), labels

    def _logits(self, images: np.ndarray) -> Tensor:
        return self.network(torch.from_numpy((images - _MEAN) / _STD).permute(0, 3, 1, 2).to(self.device))

    def _truth(self, sample: Sample) -> np.ndarray:
        assert self.spec.label_mapping and sample.mask_path
        return self.spec.label_mapping.read(sample.mask_path)


class RCNN(Peer):
    """torchvision's, with masks if the data has them, and with as few RoIs as suit a short run."""

    batch, rate = 2, 3e-4

    def __init__(self, spec: DatasetSpec, device: torch.device, resnet: Weights, max_detections: int) -> None:
        super().__init__(spec, device)
        self.with_masks, self.max_detections = spec.task == 'instances', max_detections
        self.name = 'Mask R-CNN' if self.with_masks else 'Faster R-CNN'
        backbone = resnet_fpn_backbone(backbone_name='resnet18', weights=None, norm_layer=FrozenBatchNorm2d)
        backbone.body.load_state_dict({key: value for key, value in resnet.items() if not key.startswith('fc.')})
        self.network = network = (MaskRCNN if self.with_masks else FasterRCNN)(
            backbone,
            len(spec.classes) + 1,
            min_size=(288, 320, 352, 384),  # Prediction takes the last.
            max_size=640,
            box_batch_size_per_image=128,
            box_detections_per_img=max_detections,
        ).to(memory_format=torch.channels_last)
        heads = network.rpn.head, network.roi_heads.box_head, network.roi_heads.mask_head
        self.mix_precision(backbone, *(head for head in heads if head is not None))

    def read(self, sample: Sample) -> tuple[np.ndarray, dict[str, Tensor], list]:
        image, items = _shrunk(sample), [item for item in sample.instances if not item.crowd]
        items = [item for item in items if min(item.box[2] - item.box[0], item.box[3] - item.box[1]) >= 1]
        zoom, size = image.shape[1] / sample.width, image.shape[1::-1]
        boxes = zoom * torch.tensor([item.box for item in items], dtype=torch.float32).view(-1, 4)
        labels = torch.tensor([item.label + 1 for item in items], dtype=torch.int64)
        crops = [decode_crop(resized_rle(item.segmentation or [], zoom, size)) for item in items if self.with_masks]
        return image, {'boxes': boxes, 'labels': labels}, crops

    def loss(self, examples: Sequence[Any]) -> Tensor:
        images, targets = [], []
        for image, target, crops in examples:
            masks = np.zeros((len(crops), *image.shape[:2]), np.uint8)
            for mask, (crop, x, y) in zip(masks, crops, strict=True):
                mask[y : y + crop.shape[0], x : x + crop.shape[1]] = crop
            boxes = target['boxes'].clone()
            if random.random() < 0.5:
                image, masks = image[:, ::-1].copy(), masks[..., ::-1].copy()
                boxes[:, [0, 2]] = image.shape[1] - boxes[:, [2, 0]]
            target = target | {'boxes': boxes} | ({'masks': torch.from_numpy(masks)} if self.with_masks else {})
            images.append(self._tensor(image))
            targets.append({key: value.to(self.device) for key, value in target.items()})
        return torch.stack(list(self.network(images, targets).values())).sum()

    @torch.no_grad()
    def score(self) -> Scores:
        metric = DetectionMetric(classes=self.spec.classes, max_detections=self.max_detections)
        return metric.score(self.spec.splits['val'], list(map(self._predict, self.spec.splits['val'])))

    def _predict(self, sample: Sample) -> Result:
        (found,) = self.network([self._tensor(read_image(sample.path))])
        boxes, scores, labels = (found[key].cpu().numpy() for key in ('boxes', 'scores', 'labels'))
        result = Result(class_names=self.spec.classes, boxes=boxes, scores=scores, labels=labels - 1)
        if self.with_masks:
            result.rles = [encode_crop((m[0] > 0.5).cpu().numpy(), 0, 0, *m.shape[1:]) for m in found['masks']]
        return result

    def _tensor(self, image: np.ndarray) -> Tensor:
        return torch.tensor(image, device=self.device).permute(2, 0, 1) / 255


def _shrunk(sample: Sample) -> np.ndarray:
    zoom = min(1, _LONGEST_SIDE / max(sample.width, sample.height))
    size = max(1, round(sample.width * zoom)), max(1, round(sample.height * zoom))
    return cv2.resize(read_image(sample.path), size, interpolation=cv2.INTER_AREA)
