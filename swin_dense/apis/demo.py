"""Both tasks from start to end, on generated images."""

from pathlib import Path

from swin_dense.apis.load import load
from swin_dense.apis.train import train
from swin_dense.data.images import list_images
from swin_dense.data.synthetic import make_instances, make_semantic
from swin_dense.files import make_folder
from swin_dense.inference.result import save_picture
from swin_dense.report.draw import contact_sheet
from swin_dense.report.scores import in_words

_SIZE = (192, 256)
_PICTURES = 4  # of each task
# The generated images are smaller than the lite configs expect, and enlarging them would only take time.
_RESIZES = {
    'train_dataloader.dataset.pipeline.2.scale': _SIZE,
    'val_dataloader.dataset.pipeline.1.scale': _SIZE,
    'test_dataloader.dataset.pipeline.1.scale': _SIZE,
}
_CROPS = {'train_dataloader.dataset.pipeline.3.crop_size': _SIZE, 'model.data_preprocessor.size': _SIZE}


def demo(folder: Path, iters: int, device: str | None) -> None:
    make_folder(folder)
    instances, semantic = make_instances(folder / 'data/instances'), make_semantic(folder / 'data/semantic')
    runs = [
        ('cascade_swin_t_lite', instances, 'val2017', ['bbox_mAP', 'segm_mAP'], _RESIZES),
        ('upernet_swin_t_lite', semantic, 'images/validation', ['mIoU', 'mDice'], _RESIZES | _CROPS),
    ]
    pictures, captions, summary = [], [], []
    for name, data, unseen, shown, options in runs:
        print(f'\n{name}', flush=True)
        metrics = train(name, folder / name, data=data, iters=iters, device=device, cfg_options=options)
        summary.append(f'{name}: ' + in_words({key: metrics[key] for key in shown}))
        for result in load(folder / name / 'last.pth', device=device)(list_images(data / unseen)[:_PICTURES]):
            pictures.append(result.draw(score_threshold=0.5))
            captions.append(name)
    save_picture(folder / 'predictions.jpg', contact_sheet(pictures, captions, columns=_PICTURES))
    print('\nOn images that training never saw:', *summary, f'Pictures: {folder / "predictions.jpg"}', sep='\n  ')
