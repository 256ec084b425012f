"""A change that names what its sender saw is made once, and a switch says what it leaves in service."""

import pytest

from tests.registry.test_versions import push


def listed(admin, kind, name):
    return next(each for each in admin.get(f"/v1/{kind}").json()["data"] if each["name"] == name)


@pytest.fixture
def admin(admin):
    for value in (1, 2, 3):
        push(admin, value)
    admin.put("/v1/aliases/prod", json={"targets": {"chat": 1}}).raise_for_status()
    admin.post("/v1/keys", json={"name": "team"}).raise_for_status()
    return admin


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "adapters/sql/rollback", {}),
        ("POST", "adapters/sql/promote", {"version": 1, "ignore_base_mismatch": True}),
        ("POST", "adapters/sql/prune", {"keep": 0}),
        ("DELETE", "adapters/sql", None),
        ("PUT", "aliases/prod", {"targets": {"sql": 1}}),
        ("DELETE", "aliases/prod", None),
        ("DELETE", "keys/team", None),
    ],
)
def test_a_repeated_change_is_refused(admin, method, path, body):
    query = {"etag": listed(admin, *path.split("/")[:2])["etag"]}
    assert admin.request(method, f"/v1/{path}", json=body, params=query).status_code == 200
    catalog = admin.registry.catalog_store.catalog

    reply = admin.request(method, f"/v1/{path}", json=body, params=query)
    assert (reply.status_code, reply.json()["error"]["code"]) == (409, "conflict")
    assert admin.registry.catalog_store.catalog is catalog


def test_a_key_that_was_made_again_outlasts_a_stale_delete(admin):
    admin.delete("/v1/keys/team")
    query = {"purge": True, "etag": listed(admin, "keys", "team")["etag"]}
    admin.post("/v1/keys", json={"name": "team"}).raise_for_status()

    assert admin.delete("/v1/keys/team", params=query).status_code == 409
    assert listed(admin, "keys", "team")["revoked"] is None


def test_a_new_alias_replaces_none(admin):
    replies = [
        admin.put(f"/v1/aliases/{name}?etag=absent", json={"targets": {"sql": 1}}) for name in ("new", "prod")
    ]
    assert [reply.status_code for reply in replies] == [200, 409]
    assert "exists already" in replies[1].text


def test_an_etag_covers_the_aliases_that_a_rollback_would_move_and_no_others(admin):
    etags = [listed(admin, "adapters", "sql")["etag"]]
    for target in ("sql", "sql@3"):
        admin.put("/v1/aliases/prod", json={"targets": {target: 1}})
        etags.append(listed(admin, "adapters", "sql")["etag"])
    assert etags[0] == etags[1] != etags[2]


def test_a_switch_names_what_still_serves_the_replaced_version_or_moves_the_aliases(admin):
    admin.put("/v1/aliases/prod", json={"targets": {"sql@3": 10, "sql@2": 80, "chat": 10}})
    admin.patch("/v1/routers/auto", json={"default": "sql@3"}).raise_for_status()
    admin.post("/v1/keys", json={"name": "pinned", "models": ["sql@3"]})
    assert admin.post("/v1/adapters/sql/rollback").json()["warning"] == (
        "Version 3 of 'sql' is still served through the router 'auto', the alias 'prod', the key 'pinned'."
    )
    assert "2 of 'sql' is still served through the alias 'prod'." in push(admin, 3).text
    assert admin.post("/v1/adapters/sql/promote", json={"version": 3}).json()["warning"] is None

    entry = admin.post("/v1/adapters/sql/rollback", json={"move_aliases": True}).json()
    assert admin.registry.catalog_store.catalog.aliases["prod"] == {"sql@2": 90, "chat": 10}
    assert [[each["name"] for each in version["used_by"]] for version in entry["versions"]] == [
        [],
        ["prod"],
        ["auto", "pinned"],
    ]
