"""Google Cloud Storage in memory, on loopback: the part of its JSON API that our clients use."""

import contextlib
import functools
import http.server
import itertools
import json
import re
import threading
import urllib.parse

BUCKET = "kimijax-fake"
_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/(.+))?")
_TIME = "2025-01-01T00:00:00.000Z"


class Store(http.server.ThreadingHTTPServer):
    """`objects` maps a name to its generation and content. `strays` lists unknown requests."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.strays = {}, {}, []
        self.lock, self._generations = threading.Lock(), itertools.count(1)

    def put(self, name, content):
        self.objects[name] = next(self._generations), content
        return self.describe(name)

    def describe(self, name):
        generation, content = self.objects[name]
        sizes = {"size": str(len(content)), "generation": str(generation), "metageneration": "1"}
        times = {"updated": _TIME, "timeCreated": _TIME}
        return {"kind": "storage#object", "bucket": BUCKET, "name": name, **sizes, **times}

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.objects):
            in_range = query.get("startOffset", "") <= name < query.get("endOffset", "\uffff")
            if name.startswith(prefix) and in_range:
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def handle_error(self, request, address):
        """Clients drop the requests that they no longer need."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        url = urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.lock:
            status, content, *headers = self.answer(
                url.path, dict(urllib.parse.parse_qsl(url.query)), body
            )
        if status >= 400:
            content = {"error": {"code": status, "message": content}}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for header in (*headers, ("Content-Length", len(content))):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, path, query, body):
        store = self.server
        if path in store.uploads:
            name, received = store.uploads[path]
            received += body
            if self.headers.get("Content-Range", "").endswith("/*"):
                return 308, b"", ("Range", f"bytes=0-{len(received) - 1}")
            return 200, store.put(name, bytes(received))
        if not (route := _ROUTE.fullmatch(path)):
            store.strays.append(self.requestline)
            return 404, "No such route"
        if route[1] != BUCKET:
            return 404, "The specified bucket does not exist."
        if not route[2]:
            return 200, {"kind": "storage#bucket", "name": BUCKET}
        name = urllib.parse.unquote(route[3] or "") or query.get("name")
        if not name:
            return 200, store.listing(query)
        generation, content = store.objects.get(name, (0, None))
        if content is None and self.command != "POST":
            return 404, "No such object"
        if int(query.get("ifGenerationMatch", generation)) != generation:
            return 412, "Precondition Failed"
        if int(query.get("ifGenerationNotMatch", -1)) == generation:
            return 304, b""
        if self.command == "DELETE":
            del store.objects[name]
            return 204, b""
        if self.command == "POST" and query["uploadType"] == "resumable":
            store.uploads[session := f"/session/{len(store.uploads)}"] = name, bytearray()
            return 200, b"", ("Location", store.url + session)
        if self.command == "POST":
            return 200, store.put(name, body)
        if query.get("alt") != "media":
            return 200, store.describe(name)
        return self.download(generation, content)

    def download(self, generation, content):
        stamp = ("x-goog-generation", generation), ("x-goog-metageneration", 1)
        if not (wanted := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return 200, content, *stamp
        first, last = wanted.groups()
        start = int(first) if first else max(len(content) - int(last), 0)
        part = content[start : int(last) + 1 if first and last else None]
        if not part:
            return 416, "Requested range not satisfiable"
        extent = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return 206, part, ("Content-Range", extent), *stamp

    def log_message(self, *arguments):
        pass


@functools.cache
def _store():
    """The clients read its address once, so it lasts as long as the process."""
    store = Store()
    threading.Thread(target=store.serve_forever, daemon=True).start()
    return store


@contextlib.contextmanager
def serving(patch):
    """Point every client at an empty store, with credentials that need no looking for."""
    store = _store()
    store.objects.clear()
    environment = {
        "STORAGE_EMULATOR_HOST": store.url,
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "FSSPEC_GCS_TOKEN": "anon",
        "EPATH_USE_TF": "false",
        "TENSORSTORE_GCS_BACKEND": "gcs",
        "TENSORSTORE_GCS_HTTP_URL": store.url,
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "fake",
    }
    # Were a client to ask for metadata all the same, it would show among the strays.
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        environment[name] = store.url.removeprefix("http://")
    for name, value in environment.items():
        patch.setenv(name, value)

    import fsspec.config
    import google.auth

    def look_for_credentials(*arguments, **options):
        store.strays.append("google.auth.default")
        raise AssertionError("A client looked for credentials.")

    patch.setattr(google.auth, "default", look_for_credentials)
    patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
    yield store
    assert store.strays == []
