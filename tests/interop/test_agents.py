"""The gateway for agents, through the official MCP client."""

import asyncio
import shutil
import subprocess

import httpx2
import pytest
from conftest import BINARY
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

TOOLS = ["list_metrics", "describe_metric", "query_metric", "lineage", "request_export"]
AGENTS = f"""
[people.helper]
key = "keys/helper.pub"
roles = ["agent"]
clearance = "INTERNAL"

[agents.helper]
tools = {TOOLS}
cells = 20
pending_exports = 2
"""
EXPORT = {"metrics": ["flights"], "destination": "partner", "purpose": "a summary"}
REFUSED = [
    ("query_metric", {"metric": "nothing"}, "no metric"),
    ("query_metric", {"metric": "secret"}, "no metric"),
    ("describe_metric", {"metric": "secret"}, "no metric"),
    ("query_metric", {"metric": "aircraft"}, "classified column"),
    ("lineage", {"metric": "aircraft"}, "classified"),
    ("query_metric", {"metric": "old"}, "stale"),
    ("query_metric", {"metric": "flights", "dimensions": ["tailnum"]}, "no dimension"),
    ("query_metric", {"metric": "flights", "dimensions": ["dest"]}, "budget"),
    ("query_metric", {"metric": "flights", "filters": ["month=1 OR 1=1"]}, "not an integer"),
    ("query_metric", {"metric": "flights", "sql": "SELECT * FROM flights"}, "unknown field"),
    ("request_export", EXPORT | {"destination": "press"}, "no destination"),
    ("run_sql", {"sql": "SELECT 1"}, "not on your list"),
    ("approve", {"id": "E-1"}, "not on your list"),
]


@pytest.fixture
def url(site, flights):
    site.run("keygen", "helper")
    shutil.copy(site.root / "helper.pub", site.root / "keys")
    with open(site.root / "icelock.toml", "a") as settings:
        settings.write(AGENTS)
    more = "{name: secret, agg: count, label: RESTRICTED}, {name: aircraft, agg: count_distinct, expr: tailnum}"
    header = "name: more\ntable: aviation.flights\nlabel: INTERNAL\nstale_after: 1ms\ndisclosure: {unit: row}\n"
    (site.root / "metrics/more.yaml").write_text(f"{header}metrics: [{{name: old, agg: count}}, {more}]")
    command = [BINARY, "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=site.root, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr.readline().startswith("The console is at")
        yield (site.root / "state/console.url").read_text()
        server.terminate()


def connect(site, url, way):
    if way == "http":
        token = site.run("token", "--server", url, "--key", "helper")["token"]
        http = httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}, trust_env=False, timeout=120)
        return Client(streamable_http_client(f"{url}/mcp", http_client=http))
    remote = ["--server", url] * (way == "bridge to a server")
    return Client(StdioServerParameters(command=str(BINARY), args=["mcp", "--key", "helper", *remote], cwd=site.root))


async def answer(client, tool, **arguments):
    result = await client.call_tool(tool, arguments)
    assert not result.is_error, result
    return result.structured_content


async def refusal(client, tool, arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error and result.structured_content["error"]["hint"], result
    return result.structured_content["error"]["message"]


@pytest.mark.parametrize("way", ["http", "bridge at the site", "bridge to a server"])
def test_each_tool_answers_and_each_forbidden_request_is_refused(site, url, way):
    async def converse():
        async with connect(site, url, way) as client:
            assert [tool.name for tool in (await client.list_tools()).tools] == TOOLS
            names = [metric["name"] for metric in (await answer(client, "list_metrics"))["metrics"]]
            assert names == ["flights", "total_distance", "mean_departure_delay", "old"]
            described = await answer(client, "describe_metric", metric="total_distance")
            assert (described["formula"], described["freshness"]["is_stale"]) == ("sum of distance", False)
            for _ in range(2):
                queried = await answer(client, "query_metric", metric="flights", dimensions=["month"])
                assert (queried["rows"], queried["cells_left"]) == ([["1", "27004"], ["3", "28834"]], 18)
            assert (await answer(client, "lineage", metric="flights"))["snapshots"][-1]["snapshot"] == queried[
                "snapshot"
            ]
            assert await answer(client, "request_export", **EXPORT) == {
                "id": "E-1",
                "state": "pending",
                "label": "INTERNAL",
            }
            for tool, arguments, message in REFUSED:
                assert message in await refusal(client, tool, arguments), (tool, arguments)

    asyncio.run(converse())
    calls = site.run("audit", "search", "--event", "called", "--actor", "helper")
    assert [call["status"] == "answered" for call in calls] == [True] * 6 + [False] * len(REFUSED)
    query = calls[2]
    assert (query["tool"], query["metrics"], query["snapshot"]) == (
        "query_metric",
        ["flights"],
        site.table("aviation.flights").current_snapshot().snapshot_id,
    )
    assert "count(*)" in query["call_record"]["sql"] and any(
        "disclosure" in line for line in query["call_record"]["decisions"]
    )
    site.run("audit", "verify")


def test_agents_and_people_share_one_memory_and_limits_take_effect_at_once(site, url):
    settings = site.root / "icelock.toml"

    async def converse():
        async with connect(site, url, "bridge at the site") as client:
            assert (await answer(client, "query_metric", metric="flights"))["rows"] == [["55838"]]
            assert (await answer(client, "query_metric", metric="flights", filters=["carrier!=OO"]))["rows"] == []
            export = site.ask("flights", "--where", "carrier!=OO")
            assert "with an agent's query" in export["findings"][0]["message"]
            # A pending export of its own makes no cell free, and it may have only so many.
            for _ in range(2):
                await answer(client, "request_export", **EXPORT, dimensions=["dest"])
            assert "2 exports pending" in await refusal(client, "request_export", EXPORT)
            assert "budget" in await refusal(client, "query_metric", {"metric": "flights", "dimensions": ["dest"]})
            settings.write_text(settings.read_text().replace("'lineage', ", "") + "calls_per_minute = 30\n")
            assert "not on your list" in await refusal(client, "lineage", {"metric": "flights"})
            settings.write_text(settings.read_text().replace("minute = 30", "minute = 1"))
            assert "1 call a minute" in await refusal(client, "list_metrics", {})

    asyncio.run(converse())
    assert "role agent" in site.run("mcp", "--key", "analyst", status=1)
    asking = ["export", "flights", "--to", "partner", "--purpose", "p", "--key", "helper", "--server", url]
    assert "role analyst" in site.run(*asking, status=1)
