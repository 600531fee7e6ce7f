"""Lets tests control a simulated cloud: POST /METHOD calls that method, with JSON arguments and a JSON result."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def serve(cloud, port):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            arguments = json.loads(self.rfile.read(int(self.headers["content-length"])))
            reply = json.dumps(getattr(cloud, self.path[1:])(**arguments)).encode()
            self.send_response(200)
            self.send_header("content-length", len(reply))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
