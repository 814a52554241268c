"""Stretching a learning-rate schedule to another length of run."""

from typing import Any

from swin_dense.errors import logger

Stage = dict[str, Any]  # one entry of `param_scheduler`

_NEVER = 10**9  # mmengine's own `end` of a stage that has none
_DECAYS = ('PolyLR', 'CosineAnnealingLR')


def fit_schedule(
    schedulers: Any, epoch: int, recipe: int, steps: int, cap_warm_up: bool, gentle: int = 0
) -> list[Stage]:
    """The schedule of a recipe of `recipe` steps, for a run of `steps`. An epoch has `epoch` steps.

    It stays as written where the lengths agree. Otherwise it is restated in steps and stretched, except that the
    warm-up keeps its length, up to a tenth of the run or else `gentle` steps, even if the run is shorter.
    """
    stages = [dict(stage) for stage in ([schedulers] if isinstance(schedulers, dict) else schedulers or [])]
    # This one counts validations, of which mmengine would heed only as many as there are epochs.
    plateaus = [{'end': _NEVER} | stage for stage in stages if stage['type'].startswith('ReduceOnPlateau')]
    stages = [stage for stage in stages if not stage['type'].startswith('ReduceOnPlateau')]
    restated = [_in_steps(stage, epoch, recipe) for stage in stages]
    last = max((x for x in restated if not _is_warm_up(x, recipe)), key=lambda stage: stage['end'], default=None)
    if last and steps != recipe and last['end'] < _NEVER:
        recipe = last['end']
    elif last and last['type'] in _DECAYS and not last.get('eta_min') and last['end'] < steps:
        logger.info(f'The learning rate would be 0 after {last["end"]} of {steps} steps, so its decay is stretched.')
        recipe = last['end']
    if steps != recipe:
        return _stretch(restated, recipe, steps, gentle) + plateaus
    # mmengine's own conversion would count batches, of which a step may have several.
    stages = [new if 'convert_to_iter_based' in old else old for old, new in zip(stages, restated, strict=True)]
    if cap_warm_up and stages and _is_warm_up(restated[0], recipe) and restated[0]['end'] > steps // 10:
        return _stretch(restated, recipe, steps, gentle) + plateaus
    return stages + plateaus


def _in_steps(scheduler: Stage, epoch: int, recipe: int) -> Stage:
    stage = {'begin': 0, **scheduler, 'by_epoch': False}
    stage.pop('convert_to_iter_based', None)
    if scheduler.get('by_epoch', True):
        stage.update({key: stage[key] * epoch for key in ('begin', 'end') if key in stage})
        _scale_periods(stage, epoch)
    stage['end'] = stage.get('end', recipe)
    return stage


def _scale_periods(stage: Stage, factor: float) -> None:
    for key in stage.keys() & {'T_max', 'step_size', 'total_steps'}:
        stage[key] = stage[key] and max(1, round(stage[key] * factor))
    for key in stage.keys() & {'milestones', 'periods'}:
        stage[key] = [max(1, round(step * factor)) for step in stage[key]]
    if 'periods' in stage:  # mmengine fails on a step past the last period.
        stage['periods'][-1] += len(stage['periods']) * (factor % 1 > 0)
    if stage['type'].startswith('Exponential'):
        stage['gamma'] **= 1 / factor


def _stretch(stages: list[Stage], recipe: int, steps: int, gentle: int) -> list[Stage]:
    warm_end = max((stage['end'] for stage in stages if _is_warm_up(stage, recipe)), default=0)
    # mmengine's LinearLR never leaves its starting factor when it lasts a single step.
    warm_steps = min(warm_end, steps // 10) if min(warm_end, steps // 10) > 1 else 0

    for stage in stages:
        begin = warm_steps if stage['begin'] == warm_end else round(stage['begin'] * steps / recipe)
        # A warm-up that outlasts its place overlaps the next stage, and their factors multiply.
        end = (
            max(warm_steps, min(stage['end'], gentle))
            if _is_warm_up(stage, recipe)
            else round(stage['end'] * steps / recipe)
        )
        period = stage.get('T_max') and max(1, round((stage['begin'] + stage['T_max']) * steps / recipe) - begin)
        _scale_periods(stage, steps / recipe)
        stage.update(begin=begin, end=end, **({'T_max': period} if period else {}))
        if stage.get('total_steps'):
            stage['total_steps'] = max(stage['total_steps'], stage['end'] - stage['begin'])
    return [stage for stage in stages if stage['end'] > stage['begin']]


def _is_warm_up(stage: Stage, recipe: int) -> bool:
    """Whether the stage holds the rate down at the start, and ends before the recipe does or is sure to rise."""
    name = stage['type'].rpartition('.')[2]
    if name == 'ConstantLR':
        return stage['begin'] == 0 and stage.get('factor', 1 / 3) < 1 and stage['end'] != recipe
    rises = name == 'LinearLR' and stage.get('start_factor', 1 / 3) < stage.get('end_factor', 1)
    return stage['begin'] == 0 and (rises or name == 'QuadraticWarmupLR')
