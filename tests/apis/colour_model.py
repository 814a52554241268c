"""A perfect model for flat-coloured scenes: each class is a colour channel, and each patch of it is an object."""

from dataclasses import dataclass

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from swin_dense.inference.base import BaseModel
from swin_dense.inference.result import Result


@dataclass
class ColourModel(BaseModel):
    task: str = 'instances'
    class_names = ('red', 'green', 'blue')
    category_ids = (7, 3, 20)

    def infer(self, images):
        return list(map(self.find, images))

    def find(self, image):
        if self.task == 'semantic':
            return Result(class_names=self.class_names, label_map=image.argmax(axis=2))
        boxes, labels, rles = [], [], []
        for label in range(3):
            count, patches, stats, _ = cv2.connectedComponentsWithStats((image[..., label] > 127).view(np.uint8))
            for index in range(1, count):
                x, y, width, height, _ = stats[index]
                rle = coco_mask.encode(np.asfortranarray(patches == index, np.uint8))
                boxes.append([x, y, x + width, y + height])
                labels.append(label)
                rles.append(rle | {'counts': rle['counts'].decode()})
        return Result(
            class_names=self.class_names,
            boxes=np.array(boxes, np.float32).reshape(-1, 4),
            scores=np.array([0.9, 0.6, 0.2], np.float32)[labels],
            labels=np.array(labels, np.int64),
            rles=rles if self.task == 'instances' else None,
        )
