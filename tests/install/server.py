"""Usage: server.py FOLDER CERTIFICATE KEY

Serves FOLDER/OWNER/REPO/TAG/ASSET on loopback at the addresses of GitHub's releases, with its redirects. The file
FOLDER/OWNER/REPO/latest names the latest tag, and a file ASSET.redirect sends that download elsewhere. It prints its
plain port and its TLS port, and logs each request to standard error.
"""

import http.server
import pathlib
import ssl
import sys
import threading

folder = pathlib.Path(sys.argv[1])


class Releases(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        match self.path.split("/")[1:]:
            case [owner, repo, "releases", "latest"] if (folder / owner / repo).is_dir():
                latest = folder / owner / repo / "latest"
                tag = f"/tag/{latest.read_text().strip()}" if latest.exists() else ""
                self.answer(302, location=f"/{owner}/{repo}/releases{tag}")
            case [_, _, "releases"] | [_, _, "releases", "tag", _]:
                self.answer(200, b"A web page")
            case [owner, repo, "releases", "download", tag, asset] if (folder / owner / repo / tag / asset).is_file():
                redirect = folder / owner / repo / tag / f"{asset}.redirect"
                storage = redirect.read_text().strip() if redirect.exists() else ""
                self.answer(302, location=f"{storage}/storage/{owner}/{repo}/{tag}/{asset}")
            case ["storage", owner, repo, tag, asset]:
                self.answer(200, (folder / owner / repo / tag / asset).read_bytes())
            case _:
                self.answer(404, b"Not Found")

    def answer(self, status, body=b"", location=None):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        if location:
            self.send_header("Location", location)
        self.end_headers()
        self.wfile.write(body)


plain, secure = (http.server.ThreadingHTTPServer(("127.0.0.1", 0), Releases) for _ in range(2))
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(sys.argv[2], sys.argv[3])
secure.socket = tls.wrap_socket(secure.socket, server_side=True)
print(plain.server_port, secure.server_port, flush=True)
threading.Thread(target=secure.serve_forever, daemon=True).start()
plain.serve_forever()
