"""From a path, URL, hub address or zoo name to a file on this machine. Importing needs the standard library only."""

import hashlib
import os
import re
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path

from swin_dense.compat.hub import cap_timeouts
from swin_dense.errors import UserError, logger
from swin_dense.files import cache_folder
from swin_dense.weights.zoo import MODELS, UNRELEASED, imagenet_source

Source = str | os.PathLike[str]

# What a hub repository or a `save_pretrained` folder calls its weights, best first.
HUB_WEIGHTS = ('model.safetensors', 'pytorch_model.bin')
HUB_CONFIG = 'config.json'
_HUB_ADDRESS = re.compile(r'hf://(?P<repo>[\w.-]+/[\w.-]+)(?:/(?P<file>.*))?')
_SWIN_URL = re.compile(
    r'.*(/SwinTransformer/storage/releases/download/v1\.0\.\d|/mmsegmentation/v0\.5/pretrain/swin)/swin_'
    r'(?P<arch>tiny|small|base|large)_patch4_window(?P<window>7_224|12_384)(?P<data>_22k)?(_\d{8}-\w{8})?\.pth'
)
_RESNET_URL = re.compile(
    r'.*/models/(resnet18-f37072fd|resnet34-b627a593|resnet50-0676ba61|resnet101-63fe2227|resnet152-394f9c45)\.pth'
)


class DownloadError(UserError):
    """A remote checkpoint could not be fetched."""


def check_source(checkpoint: Source) -> None:
    """Refuse a missing path, a malformed hub address or an unknown name, without using the network."""
    _locate(checkpoint)


def resolve(checkpoint: Source) -> Path:
    """The local file for `checkpoint`, downloaded into the cache if it is not there yet."""
    place = _locate(checkpoint)
    if isinstance(place, Path):
        return place
    if address := _HUB_ADDRESS.fullmatch(place):
        return _from_hub(address['repo'], address['file'])
    path = cache_path(place)
    if not path.is_file():
        from swin_dense.weights.download import download

        try:
            download(place, path)
        except UserError as error:
            if not (mirror := _hub_mirror(place)):
                raise DownloadError(str(error)) from error
            logger.info(f'Cannot download {place}, so the same weights come from {mirror}.')
            try:
                return resolve(mirror)
            except DownloadError as second:
                raise DownloadError(f'{error}\n{second}') from second
    return path


def _hub_mirror(url: str) -> str | None:
    """The hub's copy of the ImageNet weights that stock configs name."""
    if swin := _SWIN_URL.fullmatch(url):
        dataset = 'imagenet22k' if swin['data'] else 'imagenet'
        return imagenet_source(swin['arch'], int(swin['window'].partition('_')[0]), dataset)
    resnet = _RESNET_URL.fullmatch(url)
    return resnet and f'hf://timm/{resnet[1].partition("-")[0]}.tv_in1k'


def cache_path(url: str) -> Path:
    """Where the file at `url` is kept: one folder per URL, because many files share a name."""
    name = re.sub(r'[^\w.-]', '_', re.split('[?#]', url)[0].rpartition('/')[2]).strip('.') or 'checkpoint.pth'
    return cache_folder() / hashlib.sha256(url.encode()).hexdigest()[:16] / name


def _locate(checkpoint: Source) -> Path | str:
    """An existing file, or the remote address to fetch."""
    text = os.fspath(checkpoint)
    if text.startswith(('http://', 'https://')) or _HUB_ADDRESS.fullmatch(text):
        return text
    if '://' in text:
        raise UserError(f'Cannot read the address {text}. Write hf://owner/repo[/file], or an http(s):// URL.')
    path = Path(os.path.expanduser(text))
    if os.path.isfile(path):
        return path
    # Before folders: a work directory is often named after its config.
    if text in MODELS:
        return MODELS[text].url
    if text in UNRELEASED:
        raise UserError(
            f'No weights were published for {text}. Train that config, or use the nearest published model, '
            f'{UNRELEASED[text]}, with its own config.'
        )
    if os.path.isdir(path):
        for name in HUB_WEIGHTS:
            if (path / name).is_file():
                return path / name
        raise UserError(f'{path} is a folder. Name the checkpoint file in it, such as {path / "best.pth"}.')
    guesses = get_close_matches(text, MODELS, n=1, cutoff=0.8)
    hint = f'Did you mean {guesses[0]}?' if guesses else 'Give a path, a URL, hf://owner/repo or a zoo name.'
    raise UserError(f'Checkpoint {text} is neither a file nor a zoo name. {hint} `swin-dense models` lists the zoo.')


def _from_hub(repo: str, file: str | None) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    cap_timeouts()
    chosen = os.environ.get('SWIN_DENSE_CACHE')

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(repo, name, cache_dir=cache_folder() / 'hub' if chosen else None))

    preferred, older = HUB_WEIGHTS
    try:
        try:
            path = fetch(file or preferred)
        except EntryNotFoundError:
            if file:
                raise
            path = fetch(older)
        if path.name in HUB_WEIGHTS:
            # It holds the class names, and lands beside the weights.
            with suppress(EntryNotFoundError):
                fetch((file or '').removesuffix(path.name) + HUB_CONFIG)
    except Exception as error:  # The hub client's errors share no base class.
        raise DownloadError(
            f'Cannot fetch {file or "the weights"} of hf://{repo}. {_hub_problem(error)} Or name a local copy.'
        ) from error
    return path


def _hub_problem(error: BaseException) -> str:
    """The hub client reports a refusal as a failed connection, with the answer as its cause."""
    for cause in (error, error.__cause__):
        if (status := getattr(getattr(cause, 'response', None), 'status_code', None)) in (401, 403, 404):
            return (
                f'The hub answered {status}: it is absent, private or gated. Check the name, '
                'or accept its terms and run `hf auth login`.'
            )
    reason = str(error).strip().partition('\n')[0]
    return f'Check the name and the connection. The hub client says: {reason}'
