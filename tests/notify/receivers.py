"""Servers on loopback that take what the notifier sends."""

import json
import socketserver
import threading
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Running:
    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def address(self):
        return f"127.0.0.1:{self.server_address[1]}"


class _Post(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.answer(body)
        self.server.tries += 1
        if status == 200:
            self.server.headers = self.headers
            self.server.bodies.append(body)
        reply = b"ok" if status == 200 else self.path.encode()  # as error pages often do
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


class HttpReceiver(_Running, ThreadingHTTPServer):
    """Keeps the JSON of each POST that it accepts. `answer` gives a body its status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Post)
        self.url = f"http://{self.address}"
        self.bodies, self.tries, self.answer = [], 0, lambda body: 200

    def told(self):
        return [(body["status"], body["key"]) for body in self.bodies]


class _Smtp(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                data = b"".join(iter(self.rfile.readline, b".\r\n"))
                self.server.mails.append(message_from_bytes(data, policy=policy.default))
            self.wfile.write(b"250 ok\r\n")


class MailReceiver(_Running, socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Smtp)
        self.mails = []
