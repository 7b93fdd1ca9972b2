"""Stands before llama-server and passes every byte on. To a request with one prompt it adds the slot to run in."""

from __future__ import annotations

import http.client
import json
import selectors
import socket
import socketserver
from contextlib import ExitStack, closing, suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from kvpack.inference.llama_prompts.slots import Slots

_CHAT, _TEXT = ("/v1/chat/completions", "/chat/completions"), ("/v1/completions", "/completions", "/completion")
#: A larger body goes to the server unread, which has a limit of its own.
_MOST_BYTES = 2**25


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, host: str, port: int, upstream: Path, slots: Slots) -> None:
        self.upstream, self.slots = upstream, slots
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Request)

    def connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        with ExitStack() as failing:
            failing.enter_context(connection).connect(str(self.upstream))
            failing.pop_all()
        return connection


class _Request(BaseHTTPRequestHandler):
    server: Relay
    rbufsize = 0  # what is not read here must still be in the socket
    disable_nagle_algorithm = True
    timeout = 600  # seconds for a client to send, or to take, a piece

    def relay(self) -> None:
        if self.command == "POST" and unquote(self.path).startswith("/slots"):
            return self._refuse(501, "With --prompt-cache, kvpack saves and restores the slots.")
        with suppress(ConnectionError, TimeoutError), ExitStack() as stack:
            body = self._body()
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):  # the server words the error
                if tokens := self._prompt(request := json.loads(body)):
                    slot = stack.enter_context(self.server.slots.serving(tokens, self._ask))
                    body = json.dumps(request | {"id_slot": slot}).encode()
            try:
                upstream = stack.enter_context(self.server.connect())
            except OSError:
                return self._refuse(503, "llama-server is starting.")
            self._pass_on(upstream, body)
            self.connection.shutdown(socket.SHUT_RDWR)  # the client need not wait for the saving

    do_GET = do_POST = do_PUT = do_DELETE = do_OPTIONS = do_HEAD = relay

    def _body(self) -> bytes:
        length = self.headers.get("Content-Length", "")
        if self.path not in _CHAT + _TEXT or not length.isdecimal() or len(length) > 9 or int(length) > _MOST_BYTES:
            return b""
        if "Expect" in self.headers:
            del self.headers["Expect"]
            self.connection.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = bytearray()
        while piece := self.rfile.read(int(length) - len(body)):
            body += piece
        return bytes(body)

    def _prompt(self, request: Any) -> list[int] | None:
        """Only a client with the right key gets as far as the folder, since the server tokenizes with its headers."""
        if not isinstance(request, dict) or "id_slot" in request or request.get("cache_prompt") is False:
            return None
        prompt = self._ask("/apply-template", request)["prompt"] if self.path in _CHAT else request["prompt"]
        if isinstance(prompt, str) or all(type(token) is int and 0 <= token < 2**31 for token in prompt):
            return self._ask("/tokenize", {"content": prompt, "add_special": True, "parse_special": True})["tokens"]
        return None

    def _ask(self, path: str, body: Any) -> Any:
        headers = {name: value for name in ("Authorization", "X-Api-Key") if (value := self.headers.get(name))}
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = self.server.connect()
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            connection.request(method, path, data, headers)
            answer = json.load(response := connection.getresponse())
        if response.status != 200:
            raise OSError(answer["error"]["message"])
        return answer

    def _pass_on(self, upstream: socket.socket, body: bytes) -> None:
        """Until either side closes. The server then drops a request whose client has left."""
        own = {"content-length": str(len(body))} if body else {}
        own |= {} if "Upgrade" in self.headers else {"connection": "close"}
        headers = [*(item for item in self.headers.items() if item[0].lower() not in own), *own.items()]
        head = "\r\n".join([self.requestline, *(f"{name}: {value}" for name, value in headers), "", ""])
        upstream.sendall(head.encode("latin-1") + body)
        with selectors.DefaultSelector() as selector:
            selector.register(upstream, selectors.EVENT_READ, self.connection)
            selector.register(self.connection, selectors.EVENT_READ, upstream)
            while True:
                for ready, _ in selector.select():
                    if not (piece := ready.fileobj.recv(2**16)):  # type: ignore[union-attr]
                        return
                    ready.data.sendall(piece)

    def _refuse(self, status: int, message: str) -> None:
        self.send_response_only(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"code": status, "message": message, "type": "server_error"}}).encode())
