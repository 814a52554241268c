"""What the classes that a config names can tell about it, and the fitting to new classes that both tasks share."""

import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from mmengine.config import Config
from mmengine.registry import Registry

from swin_dense.config.tree import sections
from swin_dense.errors import UserError, logger

Section = dict[str, Any]
_COUNTS = ('num_classes', 'num_things_classes')


def scoped(registry: Registry) -> Any:
    """The default scope's registry under one of mmengine's own, which does not look into its children."""
    with registry.switch_scope_and_registry(None) as found:
        return found


def lineage(section: Section | None, registry: Registry) -> dict[str, type]:
    """The class that a section names, then its bases, by name. Empty for a type that the registry lacks."""
    name = (section or {}).get('type')
    found = registry.get(name) if isinstance(name, str) and name[:1].isalpha() else None
    return {base.__name__: base for base in getattr(found, '__mro__', ())}


def has_default(section: Section, registry: Registry, argument: str) -> bool:
    """Whether the section's class takes `argument` and may be built without it."""
    constructors = [vars(base).get('__init__') for base in lineage(section, registry).values()]
    found = [inspect.signature(function).parameters.get(argument) for function in filter(None, constructors)]
    return any(parameter.default is not parameter.empty for parameter in filter(None, found))


def class_parts(value: Any, registry: Registry, fixed: Collection[str]) -> Iterator[Section]:
    """The sections that take the number of classes, but for those under a key, or of a class, in `fixed`."""
    if isinstance(value, dict) and not lineage(value, registry).keys() & fixed:
        if 'num_classes' in value or any(has_default(value, registry, name) for name in _COUNTS):
            yield value
        value = [item for key, item in value.items() if key not in fixed]
    for item in value if isinstance(value, list | tuple) else ():
        yield from class_parts(item, registry, fixed)


def fit_class_weights(head: Section, before: int | None, count: int) -> None:
    """Fit the lists of `class_weight` in a head's losses, which were written for `before` classes."""
    for key, losses in head.items():
        for loss in sections(losses) if key.startswith('loss') else ():
            weights = loss.get('class_weight')
            spare = int(key == 'loss_cls' and not loss.get('use_sigmoid'))  # the last entry is for "no object"
            if not isinstance(weights, list | tuple) or len(weights) == count + spare:
                continue
            if len(weights) - spare != before:
                raise UserError(f'{key}.class_weight has {len(weights)} entries, but needs {count + spare}.')
            if len(own := set(weights[:before])) > 1:
                logger.warning(
                    f'{key}.class_weight is for {before} other classes, so the {count} classes weigh the same.'
                )
            loss['class_weight'] = [own.pop() if len(own) == 1 else 1.0] * count + list(weights[before:])


def default_names(config: Config, count: int, registry: Registry, usual: Sequence[str]) -> list[str]:
    """The names of `count` classes: those of the config's test data, or else the `usual` ones, or else numbers."""
    listings = []
    for section in sections(config.get('test_dataloader')):
        listings.append((section.get('metainfo') or {}).get('classes'))
        if 'pipeline' in section:
            listings += [getattr(base, 'METAINFO', {}).get('classes') for base in lineage(section, registry).values()]
    fitting = (names for names in [*listings, usual] if isinstance(names, list | tuple) and len(names) == count)
    return [str(name).strip() for name in next(fitting, range(count))]


def drop_teacher(model: Section) -> None:
    """Reduce a distillation model to its student, which is all that its checkpoints hold."""
    for key in [key for key in model if 'teacher' in key]:
        del model[key]
    model['type'] = 'SingleStageDetector'


def prediction_steps(config: Any) -> list[Section]:
    """The steps that a test image goes through, with those of any wrappers round the data set."""
    dataset = (config.get('test_dataloader') or config.get('val_dataloader') or {}).get('dataset')
    steps: list[Section] = []
    while isinstance(dataset, dict):
        steps = [*(dataset.get('pipeline') or ()), *steps]
        dataset = dataset.get('dataset') or next(iter(dataset.get('datasets') or ()), None)
    if not steps:
        raise UserError('The config has no test_dataloader.dataset.pipeline, which prediction needs.')
    return steps
