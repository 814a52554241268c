"""Messages from mmengine, mmdet and mmseg that recur in every run and ask nothing of the user."""

import logging
import warnings

WARNINGS = (
    r'.*`*build_loss`* would be deprecated',
    r'Default ``avg_non_ignore`` is False',
    r'For binary segmentation, we suggest using',
    r'To copy construct from a tensor',
    r'.*`num_anchors` is deprecated',
    r'"dropout" is deprecated in `FFN',
    r'.*broadcast_buffers',
    r'torch.meshgrid. in an upcoming release',
    r'Detected call of `scheduler.step\(\)` before',
    r'The draw is False',
    r"'pin_memory' argument is set as true but no accelerator",
    r'Unnecessary conv bias before',
    r'In MMCV v1.4.4, we modified',
    r'.*(pos|neg)_bboxes is deprecated',
    r'The arguments `dropout` in MultiheadAttention',
    r'`torch.cuda.amp.autocast.*is deprecated',
    r'This overload of addmm is deprecated',
    r'Multi-processing start method `fork` is different from the previous setting `forkserver`',
    r'Setting (OMP|MKL)_NUM_THREADS',
    r'.*`torch.jit.(script|interface)\w*` is deprecated',
    r'`TorchScript` support for functional optimizers',
)
_LOG_LINES = (
    *('"FileClient" will be deprecated', '"HardDiskBackend" is the alias', 'is skipped since its requires_grad'),
    *('Hooks will be executed in', 'paramwise_options --', 'Exp name: ', 'Checkpoints will be saved to'),
    *('The prefix is not set in metric', 'Gradient accumulative may slightly', 'Resumed iteration number is not'),
)


def hide_known_warnings() -> None:
    """Filter these by their text. Hiding whole categories would also hide real problems."""
    for pattern in WARNINGS:
        warnings.filterwarnings('ignore', message=pattern)


def is_news(record: logging.LogRecord) -> bool:
    """A filter for mmengine's logger."""
    return not any(line in record.getMessage() for line in _LOG_LINES)
