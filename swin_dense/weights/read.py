"""Reading a checkpoint as data: weights, metadata and class names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from swin_dense.errors import UserError
from swin_dense.weights.sources import HUB_CONFIG, HUB_WEIGHTS, Source, resolve
from swin_dense.weights.unpickle import unpickle

FORMAT_VERSION = 2


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's parts. `state_dict` has the names as stored, and `content` is the whole top-level dict."""

    source: str
    state_dict: dict[str, Tensor] = field(repr=False)
    meta: dict[str, Any] = field(repr=False)
    classes: list[str] | None = field(repr=False)
    content: dict[str, Any] = field(repr=False)


def read_checkpoint(source: Source) -> Checkpoint:
    """Read a path, URL, hf://owner/repo[/file] or zoo name, without running anything in the file."""
    path = resolve(source)
    try:
        content = load_file(path) if path.suffix == '.safetensors' else unpickle(path)
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f'Cannot read {path}: {error.strerror}.') from error
    except Exception as error:  # Damaged bytes raise almost any type from inside the unpickler.
        raise UserError(
            f'{path} is cut short, damaged, or not a checkpoint. Expected a file written by torch.save, or a '
            '.safetensors file. If it was downloaded, delete it and fetch it again.'
        ) from error
    return as_checkpoint(content, str(source), _hub_classes(path))


def as_checkpoint(content: Any, source: str, classes: list[str] | None = None) -> Checkpoint:
    """Take apart what a checkpoint file held: a state dict, bare or inside a container."""
    content = dict(content) if isinstance(content, Mapping) else {}
    meta = _section(content, 'meta')
    version = meta.get('format_version', FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise UserError(
            f'{source} has checkpoint format {version!r}, and this swin_dense reads up to {FORMAT_VERSION}. '
            'Upgrade swin_dense.'
        )
    weights = _section(content, 'state_dict') or _section(content, 'model') or content
    if not weights or not all(isinstance(key, str) and isinstance(value, Tensor) for key, value in weights.items()):
        raise UserError(
            f"{source} holds no weights. Expected named tensors, at the top level or under 'state_dict' or 'model'."
        )
    stored = _names(_section(meta, 'dataset_meta').get('classes')) or _names(meta.get('CLASSES'))
    return Checkpoint(source, weights, meta, stored or classes, content)


def _section(content: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = content.get(key)
    return dict(value) if isinstance(value, Mapping) else {}


def _names(value: Any) -> list[str] | None:
    # `classes = ('person')` is a common slip in one-class configs.
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
        # The published ADE20K files spell one class 'bed '.
        return [name.strip() for name in names]
    return None


def _hub_classes(weights: Path) -> list[str] | None:
    """The class names in the transformers config that lies beside a hub model's weights."""
    config = weights.with_name(HUB_CONFIG)
    if weights.name not in HUB_WEIGHTS or not config.is_file():
        return None
    try:
        labels = json.loads(config.read_bytes()).get('id2label') or {}
        return _names([labels[label] for label in sorted(labels, key=int)])
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise UserError(f'Cannot read the class names in {config}: {error}. Repair or remove that file.') from error
