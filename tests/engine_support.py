"""A tiny real model behind the patched vLLM's protocol."""

from contextlib import contextmanager

from manifold.api.engine import create_engine_app
from manifold.api.guards import Keys
from tests.support import serving_app
from tests.tiny_models import CHAT_TEMPLATE, tiny_engine, tiny_tokenizer

MODEL = "tiny/llama"


@contextmanager
def engine_server(captures, *, engine=None, keys=None, wrap=lambda app: app, **options):
    """Yields its URL. `wrap` puts ASGI middleware around it, to watch it or to break it."""
    engine = engine or tiny_engine(tokenizer=tiny_tokenizer(CHAT_TEMPLATE))
    with serving_app(wrap(create_engine_app(engine, captures, keys or Keys(), **options))) as url:
        yield url
