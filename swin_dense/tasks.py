"""Choosing the task of a config. Detection never imports mmseg."""

from importlib import import_module
from typing import cast

from mmengine.config import Config

from swin_dense.engine.task import Task
from swin_dense.errors import UserError

_PACKAGES = {'mmdet': 'det', 'mmseg': 'seg'}


def task_of(config: Config) -> Task:
    scope = config.get('default_scope')
    if not isinstance(scope, str) or scope not in _PACKAGES:
        raise UserError(f"The config's default_scope is {scope!r}. It must be 'mmdet' or 'mmseg'.")
    return cast(Task, import_module(f'swin_dense.{_PACKAGES[scope]}.task'))
