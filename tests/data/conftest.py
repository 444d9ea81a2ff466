"""A mock of the GDC API on 127.0.0.1. These tests can connect to nothing else."""

import http.server
import json
import socket
import threading

import pytest

from data import tcga

MAX_PAGE_SIZE = 150


class MockGdcServer(http.server.HTTPServer):
    """Filters, sorts and paginates `records`, and returns the requested fields.

    Each item of `response_overrides` replaces one response: with an HTTP status, a JSON body,
    "disconnect" or "truncate". None leaves that response unchanged.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.records = {"/files": [], "/cases": []}
        self.response_overrides, self.queries, self.retry_delays = [], [], []

    def search_records(self, path, query):
        records = self.records[path]
        for term in query["filters"]["content"]:
            field, values = term["content"]["field"], term["content"]["value"]
            records = [record for record in records if record[field] in values]
        records = sorted(records, key=lambda record: record[query["sort"].removesuffix(":asc")])
        fields = f"{query['fields']},{query.get('expand')}".split(",")
        page = records[query["from"] :][: min(query["size"], MAX_PAGE_SIZE)]
        hits = [{field: record[field] for field in fields if field in record} for record in page]
        return {"data": {"hits": hits, "pagination": {"total": len(records)}}, "warnings": {}}


class RequestHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        query = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.queries.append((self.path, query))
        override = server.response_overrides.pop(0) if server.response_overrides else None
        if override == "disconnect":
            return
        content = (
            override if isinstance(override, dict) else server.search_records(self.path, query)
        )
        body = json.dumps(content).encode()
        self.send_response(override if isinstance(override, int) else 200)
        if override == 429:
            self.send_header("Retry-After", "7")
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body[:20] if override == "truncate" else body)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def gdc_server(monkeypatch):
    """Replaces the default URL with the mock's, and fails a test that connects anywhere else."""
    with MockGdcServer() as server:
        create_connection = socket.create_connection

        def connect_to_mock_only(address, *args, **kwargs):
            if address != server.server_address:
                pytest.fail(f"A test tried to connect to {address}.")
            return create_connection(address, *args, **kwargs)

        monkeypatch.setattr(socket, "create_connection", connect_to_mock_only)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(tcga, "API_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(tcga, "sleep", server.retry_delays.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
