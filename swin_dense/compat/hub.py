"""The Hugging Face client's connections overflow with a timeout of 2**31 milliseconds or more."""


def cap_timeouts() -> None:
    """People write a huge number for no limit."""
    from huggingface_hub import constants

    for name in ('HF_HUB_ETAG_TIMEOUT', 'HF_HUB_DOWNLOAD_TIMEOUT'):
        setattr(constants, name, min(getattr(constants, name), 2**31 // 1000))
