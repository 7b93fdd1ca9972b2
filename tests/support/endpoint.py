"""`kvpack serve --engine transformers` on a thread of the test's own process."""

import http.client
import json
import threading
import time
from contextlib import closing, contextmanager
from unittest import mock

import uvicorn

from kvpack.cli.main import build_parser
from support.generation import CHAT_TEMPLATE, letter_tokenizer
from support.load import client_for
from support.ports import free_port
from support.tiny_models import tiny_model


def saved_model(folder, family="llama", template=CHAT_TEMPLATE, **options):
    tiny_model(family, **options).save_pretrained(folder)
    letter_tokenizer(template).save_pretrained(folder)
    return str(folder)


class Server:
    def __init__(self, port, model):
        self.port, self.model, self.client = port, model, client_for(f"http://127.0.0.1:{port}")

    def complete(self, prompt, max_tokens=12, temperature=0, **more):
        fields = {"prompt": prompt, "max_tokens": max_tokens, "temperature": temperature}
        return self.client.completions.create(model=self.model, **fields, extra_body=more)

    def text(self, *args, **fields):
        return self.complete(*args, **fields).choices[0].text

    def send(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, *request):
        """The status and the text."""
        with closing(self.send(*request)) as connection:
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def metrics(self):
        lines = (line.rsplit(" ", 1) for line in self.call("/metrics")[1].splitlines() if line[0] != "#")
        return {name.removeprefix("kvpack_"): int(value) for name, value in lines}


@contextmanager
def serving(model, *flags):
    port, servers = free_port(), []

    def run(app, **options):
        servers.append(uvicorn.Server(uvicorn.Config(app, log_config=None, **options)))
        servers[0].run()

    words = ["serve", model, "--engine", "transformers", "--device", "cpu", "--port", port, *flags]
    args = build_parser("serve").parse_args(list(map(str, words)))
    with mock.patch.object(uvicorn, "run", run):
        (thread := threading.Thread(target=args.run, args=[args])).start()
        while not (servers and servers[0].started):
            assert thread.is_alive()
            time.sleep(0.02)
    try:
        with (server := Server(port, model)).client:
            yield server
    finally:
        servers[0].should_exit = True
        thread.join()
