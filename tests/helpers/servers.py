"""Servers on loopback: real ones that serve a tiny model, and a mock with configurable responses."""

import json
import os
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import gguf
import torch
import transformers
from tiny import save_model

import bias_lab as bl
from experiments.write_gguf import add_hyperparameters, write_tensors


def save_lettered_model(directory):
    """Save a tiny Llama that nearly always outputs a letter, so that letters are among its top tokens."""
    save_model(directory, "llama", vocab_size=420, rms_norm_eps=1e-5)
    module = transformers.AutoModelForCausalLM.from_pretrained(directory)
    letters = transformers.AutoTokenizer.from_pretrained(directory).convert_tokens_to_ids(list("ABCDE"))
    with torch.no_grad():
        module.model.embed_tokens.weight[:, 0] = 20
        module.lm_head.weight[:, 0] = 0
        module.lm_head.weight[letters, 0] = 4
    module.save_pretrained(directory)
    return directory


def save_gguf(directory, path, pretokenizer="gpt-2"):
    """Convert the Llama in `directory` to a GGUF file for llama.cpp, and return `path`."""
    module = transformers.AutoModelForCausalLM.from_pretrained(directory, dtype="float32")
    config, tokenizer = module.config, transformers.AutoTokenizer.from_pretrained(directory)
    writer = gguf.GGUFWriter(path, "llama")
    add_hyperparameters(writer, config)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pretokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    special_ids = set(tokenizer.added_tokens_decoder)
    writer.add_token_types(
        [
            gguf.TokenType.CONTROL if index in special_ids else gguf.TokenType.NORMAL
            for index in range(config.vocab_size)
        ]
    )
    merges = json.loads((directory / "tokenizer.json").read_bytes())["model"]["merges"]
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_add_bos_token(tokenizer.encode("a")[0] == tokenizer.bos_token_id)
    writer.add_chat_template(tokenizer.chat_template)
    write_tensors(writer, gguf.MODEL_ARCH.LLAMA, module, module.state_dict(), gguf.GGMLQuantizationType.F32)
    return path


@contextmanager
def run_server(command, log, environment=None):
    """Start a server on a free port, and yield its base_url once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command), "--host", "127.0.0.1", "--port", str(port)],
            stdout=output,
            stderr=output,
            env=os.environ | (environment or {}),
        )
    try:
        deadline = time.monotonic() + 300
        while not _is_ready(port):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text(errors="replace")
            time.sleep(0.1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        process.terminate()
        process.wait()


def _is_ready(port):
    with suppress(OSError), closing(HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200


def build_completion(text="A", top_logprobs=None, finish_reason="stop", prompt_tokens=None, **message_fields):
    """Build the status and body of a chat completion."""
    entries = [{"token": token, "logprob": logprob} for token, logprob in (top_logprobs or {}).items()]
    logprobs = top_logprobs and {"content": [{"top_logprobs": entries}]}
    choice = {
        "message": {"role": "assistant", "content": text, **message_fields},
        "logprobs": logprobs,
        "finish_reason": finish_reason,
    }
    return 200, {"choices": [choice], "usage": prompt_tokens and {"prompt_tokens": prompt_tokens}}


def load_served_model(server, **settings):
    """Load the model "m" from the FakeAPIServer `server`. `settings` go to `load_model`."""
    return bl.load_model("m", base_url=server.url, **settings)


def get_prompt(body):
    """Return the text of the last message in the request `body`."""
    return body["messages"][-1]["content"]


class FakeAPIServer(ThreadingHTTPServer):
    """A mock API server. `answer` maps a request body to (status, body); status "cut" truncates the body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.answer, self.models = lambda body: build_completion(), [{"id": "m"}]
        self.models_response = None  # a (status, body) that replaces the list of `models`
        self.routes = {}  # by path, functions like `answer` for the endpoints besides chat and models
        self.response_headers = {"Retry-After-Ms": "1"}
        self.bodies, self.headers = [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.path.endswith("/models"):
            return self._send_routed_response(None)
        self._send_response(*self.server.models_response or (200, {"data": self.server.models}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if not self.path.endswith("/chat/completions"):
            return self._send_routed_response(body)
        self._send_response(*self.server.answer(body))

    def _send_routed_response(self, body):
        route = self.server.routes.get(self.path)
        self._send_response(*route(body) if route else (404, {"detail": "Not Found"}))

    def _send_response(self, status, content):
        self.server.headers.append({name.lower(): value for name, value in self.headers.items()})
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        with suppress(ConnectionError):  # the client may have timed out
            self.send_response_only(200 if status == "cut" else status)
            self.send_header("Content-Length", len(data))
            for name, value in ({"Date": self.date_time_string()} | self.server.response_headers).items():
                self.send_header(name, value)
            self.send_header("Location", f"{self.server.url}/elsewhere")
            self.end_headers()
            self.wfile.write(data[:10] if status == "cut" else data)

    def log_message(self, *_):
        pass
