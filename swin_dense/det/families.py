"""What mmdet's families of models give and need. A class has the traits of all its bases."""

from enum import Flag, auto

from mmdet.registry import MODELS

from swin_dense.config.parts import Section, class_parts, lineage
from swin_dense.config.tree import sections


class Trait(Flag):
    MASKS = auto()  # it cannot be built without its masks
    LEARNS_FROM_BOXES = auto()  # its masks need no mask labels
    ONE_CLASS = auto()  # it finds objects but cannot tell them apart
    STUFF = auto()  # it counts things and stuff apart
    EVERY_QUERY = auto()  # it gives as many detections as it has queries
    RANKS_PROPOSALS = auto()  # by how well they fit, so that fewer will do
    TEACHER = auto()  # it trains beside a frozen model that checkpoints do not hold


TRAITS = {
    'SingleStageInstanceSegmentor': Trait.MASKS,
    'RTMDetInsHead': Trait.MASKS,
    'SCNetRoIHead': Trait.MASKS,
    'MaskFormer': Trait.MASKS | Trait.STUFF,
    'BoxInst': Trait.LEARNS_FROM_BOXES,
    'RPN': Trait.ONE_CLASS,
    'MultiInstanceBBoxHead': Trait.ONE_CLASS,
    'DynamicMaskHead': Trait.EVERY_QUERY,
    'LeanRPNHead': Trait.RANKS_PROPOSALS,
    'KnowledgeDistillationSingleStageDetector': Trait.TEACHER,
}
# These keys hold parts whose classes are not the data's: objectness, COCO's stuff, or a teacher's.
FIXED_CLASSES = ('backbone', 'rpn_head', 'semantic_head', 'teacher_bbox_head', 'teacher_config', 'train_cfg')
# The branches that an RoI head can do without, and the settings of each.
BRANCHES = {
    'mask': ('mask_head', 'mask_roi_extractor', 'mask_iou_head', 'point_head', 'feat_relay_head'),
    'semantic': ('semantic_head', 'semantic_roi_extractor'),
}
# RoI heads that differ from the standard one in their mask branch alone.
MASK_ROI_HEADS = ('MaskScoringRoIHead', 'PointRendRoIHead')


def traits(model: Section) -> Trait:
    found = Trait(0)
    for section in sections(model):
        for name in lineage(section, MODELS).keys() & TRAITS:
            found |= TRAITS[name]
    return found


def detector(model: Section) -> Section:
    """The model, or the one that a semi-supervised model wraps."""
    return model.get('detector', model)


def class_heads(model: Section) -> list[Section]:
    return list(class_parts(model, MODELS, FIXED_CLASSES))


def has_branch(model: Section, branch: str) -> bool:
    return bool((detector(model).get('roi_head') or {}).get(BRANCHES[branch][0]))


def drop_branch(model: Section, branch: str) -> None:
    head = detector(model)['roi_head']
    for key in BRANCHES[branch]:
        head.pop(key, None)
    if branch == 'mask' and lineage(head, MODELS).keys() & MASK_ROI_HEADS:
        head['type'] = 'StandardRoIHead'


def most_detections(model: Section, count: int) -> int | None:
    """How many candidates a model of learned queries ranks. mmdet fails when asked for more."""
    for section in sections(model):
        if queries := section.get('num_queries') or section.get('num_proposals'):
            head = model.get('bbox_head')
            return queries if head and not head.get('loss_cls', {}).get('use_sigmoid') else queries * count
    return None
