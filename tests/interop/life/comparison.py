"""Holding a site's files against a model. This runs no command, so it suits a restored copy too."""

from .table import Table, scan


def modelled(rows, ids):
    cells = [(*row.origin, *(row.values.get(id) for id in ids)) for row in rows]
    return sorted(cells, key=lambda row: row[:2])


def require_same(what, found, expected):
    assert found == expected, f"{what} lacks {set(expected) - set(found)}, and has {set(found) - set(expected)} too"


def require_as_modelled(site, root, model):
    require_same("the ledger", sorted(site.states(root).items()), sorted(model.states.items()))
    table = Table(root)
    ids = [column["id"] for column in model.design.columns]
    names = [column["name"] for column in model.design.columns]
    require_same("the schema", sorted(table.fields), sorted([*names, "_delivery", "_record"]))
    assert table.fields["id"]["type"] == {"int": "int", "bigint": "long"}[model.design.columns[0]["physicalType"]]
    assert table.partition_by() == model.design.partition_by

    require_same("the list of holds", table.tags, set(model.holds))
    branches = {f"staging_{id.replace('-', '_')}" for id in model.deliveries_in("pending")}
    require_same("the list of branches", table.branches, branches)
    for name, version in [("main", model.main), *((name, hold.version) for name, hold in model.holds.items())]:
        assert table.refs[name] == version.snapshot, f"{name} has moved to another snapshot"
    for version in {model.main, *(hold.version for hold in model.holds.values())}:
        what = "main" if version is model.main else f"the held snapshot {version.snapshot}"
        require_same(what, table.rows(version.snapshot, names), modelled(version.rows, ids))

    keys = [row.values["id"] for row in model.rows]
    marks = [table.metadata["properties"].get(f"icelock.watermark.{end}") for end in ("low", "high")]
    assert marks == ([str(min(keys)), str(max(keys))] if keys else [None, None]), f"the watermarks are {marks}"

    erased_files = {digest for id in model.erased for digest in model.deliveries[id].files}
    for id, delivery in model.deliveries.items():
        for digest in delivery.files:
            is_kept = (root / "state/vault" / digest[:2] / digest).exists()
            may_be_gone = model.states[id] == "purged" or id in model.erased
            # A file that was erased does not come back by being sent again.
            may_be_gone |= model.states[id] == "duplicate" and digest in erased_files
            assert is_kept or may_be_gone, f"the vault has lost the file {digest} of {id}"


def require_same_in_pyiceberg(root, model):
    ids = [column["id"] for column in model.design.columns]
    names = [column["name"] for column in model.design.columns]
    require_same("PyIceberg's main", scan(root, None, names), modelled(model.rows, ids))
    # The newest holds only, and the columns that are never renamed.
    for name, hold in list(model.holds.items())[-2:]:
        found = scan(root, hold.version.snapshot, ["id", "part"])
        require_same(f"PyIceberg's {name}", found, modelled(hold.version.rows, ["id", "part"]))
