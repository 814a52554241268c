"""Small models with weights in which every mix-up shows, and a file server on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch

WIDTH, DEPTHS, HEADS = 8, (2, 2, 2, 2), (1, 2, 4, 8)


def backbone(**options):
    from swin_dense.swin.model import SwinTransformer

    options = dict(embed_dims=WIDTH, depths=DEPTHS, num_heads=HEADS, window_size=4) | options
    return SwinTransformer(**options).eval()


@torch.no_grad()
def randomise(module, seed=0):
    """Give every weight its own value, at a scale that keeps activations near 1. Fresh norms would hide a mix-up."""
    generator = torch.Generator().manual_seed(seed)
    for key, value in module.state_dict().items():
        if not value.is_floating_point():
            continue
        noise = torch.randn(value.shape, generator=generator)
        if key.endswith('bias_table'):
            value.copy_(noise)
        elif value.ndim > 1:
            value.copy_(noise * value[0].numel() ** -0.5)
        elif key.endswith(('weight', 'running_var')):
            value.copy_(1 + 0.3 * noise.tanh())
        else:
            value.copy_(0.1 * noise)
    module.eval()
    return module


def picture(height, width, channels=3):
    return torch.randn(1, channels, height, width, generator=torch.Generator().manual_seed(1))


def snapshot(module):
    return {key: value.clone() for key, value in module.state_dict().items()}


@contextmanager
def serve(files, claimed_length=None):
    """Serve `files` (path to bytes; a str redirects). Yields the base URL and the list of paths asked for."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            body = files.get(self.path)
            if body is None:
                self.send_error(404)
            elif isinstance(body, str):
                self.send_response(302)
                self.send_header('Location', body)
                self.end_headers()
            else:
                self.send_response(200)
                self.send_header('Content-Length', str(claimed_length or len(body)))
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with HTTPServer(('127.0.0.1', 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f'http://127.0.0.1:{server.server_port}', requests
        finally:
            server.shutdown()
