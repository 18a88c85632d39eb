"""People submit files, reviewers decide them one by one, and they leave as a signed release."""

import io
import json
import pickle
import subprocess

import jsonschema
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import requests
from file_site import chart, model, tree
from matplotlib import rc_context
from matplotlib.figure import Figure
from partner_site import FORBIDDEN, csv, messages
from PIL import Image

TABLE = csv("region,patients", "north,120", "south,85")


@pytest.fixture
def files(files):
    return files.start()


def named(request):
    return {file["name"]: file for file in request["export"]["submission"]["files"]}


def test_files_are_returned_corrected_and_released_with_the_votes_that_still_hold(files):
    sent = {"chart.png": chart(), "table.csv": TABLE + b"east,3\n", "make.py": b"#!/usr/bin/env python\nprint(1)\n"}
    request = files.submit(sent, "--supporting", files.root.parent / "made/make.py")
    assert request["approvals"]["needed"] == 2
    assert "does not cover submitted files" in messages(request, "warning")
    (table,) = named(request)["table.csv"]["content"]["tables"]
    assert [cell["text"] for row in table["rows"] for cell in row if "mark" in cell] == ["3"]
    assert files.fetched(request, "reviewer1") == sent

    files.run("vote", "E-1", "chart.png", "--accept", "--key", "reviewer1")
    files.run("vote", "E-1", "table.csv", "--change", "Merge east into north", "--key", "reviewer1")
    refusal = files.attempt("approve", "E-1", "--reason", "fine", "--key", "reviewer2")
    assert refusal.returncode == 1 and "table.csv" in refusal.stderr
    assert files.run("return", "E-1", "--reason", "One count is small", "--key", "reviewer1")["state"] == "returned"
    assert "Merge east into north" in json.dumps(files.run("show", "E-1", "--key", "analyst"))

    assert files.attempt("submit", "--revises", "E-1", "--remove", "chart.png", "--key", "ana").returncode != 0
    request = files.submit({"table.csv": TABLE}, "--revises", "E-1")
    votes = {name: [vote["by"] for vote in file["votes"]] for name, file in named(request).items()}
    assert votes == {"chart.png": ["reviewer1"], "table.csv": [], "make.py": []}
    assert files.approve(request, "released")["sequence"] == 1

    outbox = files.root / "outbox/journal"
    left = tree(outbox)
    assert {sent["chart.png"], TABLE} <= set(left.values())
    assert not any(b"print(1)" in content or b"What table.csv shows" in content for content in left.values())
    subprocess.run(["sha256sum", "--check", "--quiet", "journal-000001.sha256"], cwd=outbox, check=True)
    files.run("verify", outbox / "journal-000001.sha256", "--signer", "keys/site.pub")
    assert files.run("audit", "verify")["verified"]


def test_a_submission_needs_a_destination_for_files_and_a_description_of_each(files):
    path = files.write({"table.csv": TABLE}) / "table.csv"
    words = ["submit", path, "--purpose", "a paper", "--label", "INTERNAL", "--key", "analyst"]
    assert "takes no files" in files.attempt(*words, "--to", "out", "--describe", "table.csv=Counts").stderr
    assert "--describe" in files.attempt(*words, "--to", "journal").stderr
    with files.serve() as served:
        asked = files.run("--server", served.url, *words, "--to", "journal", "--describe", "table.csv=Counts")
        document, headers = files.run("openapi"), {"Authorization": f"Bearer {served.token('reviewer1')}"}
        for route in ["/api/v1/requests/{id}", "/api/v1/requests/{id}/files"]:
            answer = requests.get(served.url + route.format(id=asked["id"]), headers=headers).json()
            schema = document["paths"][route]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
            jsonschema.validate(answer, {"allOf": [schema], "components": document["components"]})
            assert "table.csv" in json.dumps(answer)
    assert files.fetched(asked, "reviewer2") == {"table.csv": TABLE}


def workbook(spoil=lambda book: None):
    book = openpyxl.Workbook()
    book.active.append(["region", "patients"])
    book.active.append(["north", 120])
    spoil(book)
    saved = io.BytesIO()
    book.save(saved)
    return saved.getvalue()


def hide_a_sheet(book):
    book.create_sheet("rows").sheet_state = "veryHidden"


def photo(**options):
    saved = io.BytesIO()
    Image.new("RGB", (16, 16), "teal").save(saved, "jpeg", **options)
    return saved.getvalue()


def test_what_a_reviewer_cannot_see_is_refused_with_the_cause(files):
    sound = {"a.png": chart(), "b.jpg": chart("jpeg"), "c.xlsx": workbook(), "d.txt": b"A note.\n"}
    shown = named(files.submit(sound))
    assert "Matplotlib" in json.dumps(shown["a.png"]["content"]["details"])
    assert all(file["content"]["unseen"] is None for file in shown.values())

    exif = Image.Exif()
    exif[270] = "a description"
    twins = {
        "tail.png": (chart() + b"rows", "4 bytes after the image's end"),
        "tail.jpg": (photo() + b"rows", "4 bytes after the image's end"),
        "short.png": (chart()[:-30], "PNG"),
        "marked.png": (chart(metadata={"Comment": "RESTRICTED//PII"}), "RESTRICTED"),
        "exif.jpg": (photo(exif=exif), "Exif"),
        "hidden.xlsx": (workbook(hide_a_sheet), "hidden"),
        "vector.svg": (chart("svg"), "cannot be shown"),
        "paper.pdf": (chart("pdf"), "cannot be shown"),
        "model.safetensors": (model(), "cannot be shown"),
        "model.pkl": (pickle.dumps(ValueError), "pickle"),
        "word.txt": (FORBIDDEN.encode(), "word"),
    }
    request = files.submit({name: content for name, (content, _) in twins.items()}, state="quarantined")
    for name, (_, cause) in twins.items():
        errors = [finding for finding in request["findings"] if finding["severity"] == "error"]
        assert any(cause in error["message"] for error in errors if error["file"].startswith(name)), name


def test_a_classified_value_is_found_and_only_cleared_reviewers_are_told(files):
    files.settings["destinations"]["journal"]["types"] = ["safetensors"]
    files.configure()
    parquet = io.BytesIO()
    pq.write_table(pa.table({"who": ["zq_card3"], "n": [40]}), parquet, compression="zstd")
    sent = {"a.csv": csv("who,n", "ZQ-CARD1,40"), "b.safetensors": model(trained_on="zq_card2")}
    sent |= {"c.parquet": parquet.getvalue(), "d.csv": TABLE}
    request = files.submit(sent)
    hits = {name: file["content"]["classified_values"] for name, file in named(request).items()}
    assert {name: [hit["values"] for hit in found] for name, found in hits.items()} == {
        "a.csv": [["ZQ-CARD1"]],
        "b.safetensors": [["zq_card2"]],
        "c.parquet": [["zq_card3"]],
        "d.csv": [],
    }
    assert "classified column" not in json.dumps(files.run("show", "E-1", "--key", "analyst"))
    refusal = files.attempt("approve", "E-1", "--reason", "fine", "--key", "reviewer1")
    assert refusal.returncode == 1 and "a.csv" in refusal.stderr

    files.change("purge", "I-1")
    assert not any(content in sent.values() for content in tree(files.root / "state").values())
    assert files.run("audit", "verify")["verified"]


def test_a_classified_value_is_found_in_a_pdf_in_decomposed_letters_and_in_the_purpose(files):
    files.settings["destinations"]["journal"]["types"] = ["pdf"]
    files.configure()
    files.publish("4,north,Zo\u00eb M\u00fcller,plain")
    sent = {"name.txt": "Zoe\u0308 Mu\u0308ller".encode()}
    for font in [3, 42]:
        figure, saved = Figure(), io.BytesIO()
        figure.suptitle("zq_card1")
        with rc_context({"pdf.fonttype": font}):
            figure.savefig(saved, format="pdf")
        sent[f"{font}.pdf"] = saved.getvalue()
    assert {name for name, file in named(files.submit(sent)).items() if file["content"]["classified_values"]} == set(
        sent
    )

    files.submit({"a.csv": TABLE})
    request = files.submit({}, "--revises", "E-2", "--purpose", "about zq_card2")
    assert named(request)["a.csv"]["content"]["classified_values"][0]["values"] == ["zq_card2"]


def test_small_counts_are_marked_in_tables_as_people_write_them(files):
    tables = {
        "note.csv": csv("ward,n", "a,3", "b,40", "Source: the site"),
        "title.csv": csv("Stays by ward", "", "ward;n", "a;3", "b;40"),
        "column.csv": csv("n", "3", "40"),
        "headless.csv": csv("a,3", "b,40"),
        "percent.csv": csv("day,n", "1/2/2025,3 (2%)", "2/2/2025,40 (30%)"),
    }
    for name, file in named(files.submit(tables)).items():
        (table,) = file["content"]["tables"]
        assert [cell["text"][0] for row in table["rows"] for cell in row if "mark" in cell] == ["3"], name


def test_a_purge_names_and_erases_the_submissions_of_those_who_have_read_its_rows(files):
    files.sql("SELECT id FROM sales.orders", person="ben")
    spill = files.publish("4,north,zq_card4,plain")
    files.sql("SELECT id FROM sales.orders", person="ana")
    for person in ["ana", "ben"]:
        files.submit({"a.csv": TABLE + person.encode() + b",50\n"}, person=person)
    purge = files.ask("purge", spill["id"])
    assert "1 request whose requesters have read it: E-1" in messages(purge, "warning")
    files.approve(purge)
    assert [files.run("show", id)["state"] for id in ["E-1", "E-2"]] == ["withdrawn", "pending"]
