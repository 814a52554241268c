"""The config inside a checkpoint, which is a stranger's data.

mmengine imports dotted type names, mmcv passes the NMS type to `eval`, and some registered classes run a config file
or unpickle a path that their arguments name. So a model is built from a stored config only if each type is listed here.
"""

from collections.abc import Mapping
from typing import Any

from swin_dense.config.tree import as_plain, sections
from swin_dense.errors import UserError
from swin_dense.fast.twins import stock_name
from swin_dense.weights.read import Checkpoint

_BUILDABLE = frozenset(
    """
    ATSS CascadeRCNN EncoderDecoder FasterRCNN HybridTaskCascade MaskRCNN SparseRCNN
    DetDataPreprocessor SegDataPreProcessor SwinDense SwinAblation ResNet FPN PAFPN GlobalAttention
    ATSSHead RPNHead EmbeddingRPNHead StandardRoIHead CascadeRoIHead HybridTaskCascadeRoIHead SparseRoIHead
    SingleRoIExtractor RoIAlign ConvFCBBoxHead Shared2FCBBoxHead Shared4Conv1FCBBoxHead DIIHead DynamicConv
    FCNMaskHead HTCMaskHead FusedSemanticHead UPerHead FCNHead AnchorGenerator DeltaXYWHBBoxCoder
    CrossEntropyLoss FocalLoss DiceLoss LovaszLoss L1Loss SmoothL1Loss IoULoss GIoULoss DIoULoss CIoULoss
    BN SyncBN GN LN ReLU GELU deconv nms soft_nms ReadImage Resize Pad PackDetInputs PackSegInputs
    """.split()  # noqa: SIM905
)
# These only matter in training, and several of them name files.
_TRAINING_ONLY = ('init_cfg', 'pretrained', 'train_cfg', 'class_weight', 'sampler', 'batch_augments')


def refuse_planted_code(checkpoint: Checkpoint, trusted: Mapping[str, Any]) -> None:
    """Refuse a stored config that names code, unless the user's own config names the same."""
    stored = _stored(checkpoint)
    known = [section.get('type') for section in sections(dict(trusted))]
    for section in sections(stored):
        name = section.get('type', 'ReLU')
        is_class = isinstance(name, str) and name.isidentifier() and name[0].isupper()
        if 'custom_imports' in section or '_scope_' in section:
            name = section.get('custom_imports') or section.get('_scope_')
        elif is_class or name in known or name in [*_BUILDABLE, 'norm', 'value']:
            continue
        raise UserError(f'Refused {checkpoint.source}: its stored config names code ({name!r:.80}). Nothing was run.')


def prediction_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """The parts of the stored config that prediction needs, once they are known to be safe to build."""
    refuse_planted_code(checkpoint, {})
    stored = _stored(checkpoint)
    try:
        pipeline = stored['test_dataloader']['dataset']['pipeline']
        settings = {name: stored[name] for name in ('default_scope', 'model')}
    except (KeyError, TypeError):
        raise UserError(
            f'{checkpoint.source} was not written by swin_dense, so it holds no config that can be used. '
            'Name one with --config (in Python, config=...).'
        ) from None
    settings['test_dataloader'] = {'dataset': {'pipeline': pipeline}}
    for section in sections(settings):
        section.update(dict.fromkeys(section.keys() & _TRAINING_ONLY))
        section.pop('attention', None)  # It suited the device that trained the model.
        if stock_name(section.get('type', 'ReLU')) not in _BUILDABLE:
            raise UserError(
                f'Refused the config stored in {checkpoint.source}: {section["type"]} is not known to be safe to '
                "build. If you trust it, pass the run's config.py with --config (in Python, config=...)."
            )
    return settings


def _stored(checkpoint: Checkpoint) -> Any:
    # Files of mmdet 2 keep their config as Python text under the same key. That is never run.
    stored = checkpoint.meta.get('config')
    return as_plain(stored, f'The config in {checkpoint.source}') if isinstance(stored, Mapping) else {}
