"""No admin route passes over a part of its request."""

import re

import pytest

from tests.registry.in_process import adapter_files, bearer, zipped


def admin_routes(admin):
    """Every operation that refuses a caller who lacks the admin key, and the two that teams may call too."""
    yield from (("GET", "/v1/usage"), ("POST", "/v1/feedback"))
    for path, operations in admin.get("/openapi.json").json()["paths"].items():
        url = re.sub(r"{\w+}", "auto" if path.startswith("/v1/routers") else "sql", path)
        for method in map(str.upper, operations):
            if admin.request(method, url, headers=bearer("none")).status_code == 401:
                yield method, url


def test_every_admin_route_refuses_an_unknown_query_parameter_or_field(admin):
    admin.put("/v1/adapters/sql", content=zipped(adapter_files(1))).raise_for_status()
    routes, before = list(admin_routes(admin)), admin.registry.catalog_store.catalog
    assert len(routes) > 25
    routes.remove(("PUT", "/v1/models/sql"))  # it has a `dry_run`; see test_live_models.py
    for method, url in routes:
        replies = [admin.request(method, url, params={"dry_run": "true"})]
        if re.fullmatch(r"PUT /v1/(adapters|routers)/\w+", f"{method} {url}"):
            replies += [admin.put(url, files={"files": zipped(adapter_files(2))}, data={"dry_run": "true"})]
        else:
            replies += [admin.request(method, url, json={"dry_run": value}) for value in (True, None)]
        for reply in replies:
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "dry_run"), (method, url)
    assert admin.registry.catalog_store.catalog is before


def test_a_key_with_misnamed_limits_is_not_created(admin):
    reply = admin.post("/v1/keys", json={"name": "x", "allowed_models": ["embed"], "rpm": 1})
    assert reply.status_code == 400
    assert "takes: name, models, requests_per_minute" in reply.json()["error"]["message"]
    assert admin.get("/v1/keys").json()["data"] == []


@pytest.mark.parametrize(
    "request_parts",
    [{"json": {"purge": True}}, {"content": "purge=true"}, {"params": [("purge", True), ("purge", False)]}],
)
def test_a_known_parameter_in_the_wrong_place_or_given_twice_is_refused(admin, request_parts):
    admin.post("/v1/keys", json={"name": "x"})
    assert admin.request("DELETE", "/v1/keys/x", **request_parts).status_code == 400
    assert admin.get("/v1/keys").json()["data"][0]["revoked"] is None
