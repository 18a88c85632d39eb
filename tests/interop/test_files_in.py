"""Models and scan rules come in through feeds of files, and reach people and folders."""

import bz2
import gzip
import hashlib
import io
import lzma
import pickle
import shutil
import zlib

import gguf
import numpy as np
import onnx
import pytest
from file_site import model, tarred, tree
from partner_site import FORBIDDEN, messages, zipped


def details(request, position=0):
    return {detail["name"]: detail for detail in request["file_set"]["files"][position]["details"]}


def test_a_model_is_published_listed_fetched_and_purged(files):
    files.add_feed("models", ["safetensors", "text"], folder="models", readers=["ana", "dee"])
    first = {"model.safetensors": model(), "docs/README.md": b"A zq_small model.\n"}
    request = files.bring("models", first)
    assert files.attempt("fetch", "I-1", "--out", "early", "--key", "reviewer1").returncode == 1
    assert tree(files.root / "models") == {} and (files.root / "models").stat().st_mode & 0o777 == 0o750
    files.approve(request)

    listed = files.table("files.models").scan().to_arrow().to_pylist()
    assert {row["name"]: row["sha256"] for row in listed} == {
        name: hashlib.sha256(content).hexdigest() for name, content in first.items()
    }
    assert files.fetched(request) == tree(files.root / "models/latest") == first
    assert len(files.reads("--actor", "ana")) == 2
    for person in ["ben", "dee"]:
        assert files.attempt("fetch", "I-1", "--out", "refused", "--key", person).returncode != 0
    with files.serve() as served:
        files.run("--server", served.url, "fetch", "I-1", "--out", "remote", "--key", "ana")
    assert tree(files.root / "remote") == first

    second = files.bring("models", {"model.safetensors": model(rows=5)})
    changes = {file["name"]: file["change"] for file in second["file_set"]["files"]}
    assert changes == {"model.safetensors": "changed", "docs/README.md": "removed"}
    (changed,) = [file for file in second["file_set"]["files"] if file["change"] == "changed"]
    assert {"name": "parameters", "value": "18", "before": "15"} in changed["details"]
    files.approve(second)
    assert (files.root / "models/latest").readlink().name == "I-2"
    files.change("retract", "I-2")
    assert tree(files.root / "models/latest") == first and not (files.root / "models/I-2").exists()

    files.change("purge", "I-1")
    shutil.rmtree(files.root / "remote")
    assert not any(b"zq_small" in content for content in tree(files.root).values())
    assert files.table("files.models").scan().to_arrow().num_rows == 0
    assert files.run("audit", "verify")["verified"]


def test_a_type_is_told_by_content_and_a_feed_states_sizes_and_companions(files):
    files.add_feed("models", ["safetensors"], max_file_size="1KiB", requires=["*.md"])
    card = {"card.md": model()}
    files.turns_away("models", {"m.safetensors": b"plain text\n"} | card, "has the type text")
    files.turns_away("models", {"m.safetensors": model(rows=500)} | card, "the feed allows 1.0 KiB")
    files.turns_away("models", {"m.safetensors": model()}, "requires a file named *.md")
    files.bring("models", {"weights.txt": model(rows=2)} | card)


def gguf_model(folder):
    writer = gguf.GGUFWriter(folder / "m.gguf", "llama")
    writer.add_tensor("token_embd.weight", np.ones((8, 32), "float32"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return (folder / "m.gguf").read_bytes()


def onnx_model(_folder):
    weight = onnx.numpy_helper.from_array(np.ones((8, 32), "float32"), "w")
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, None]) for name in "xy")
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], "net", [x], [y], [weight])
    return onnx.helper.make_model(graph).SerializeToString()


@pytest.mark.parametrize(
    ("kind", "make", "parameters"),
    [("safetensors", lambda _: model(), "15"), ("gguf", gguf_model, "256"), ("onnx", onnx_model, "256")],
)
def test_a_model_is_summarised_and_its_damaged_twins_are_refused(files, tmp_path, kind, make, parameters):
    files.add_feed("models", [kind])
    sound = make(tmp_path)
    assert details(files.bring("models", {"m": sound}))["parameters"]["value"] == parameters
    for twin in [sound[:-40], sound + b"\xff" * 100]:
        assert f"{kind} " in messages(files.bring("models", {"m": twin}, "quarantined")).lower()


def test_a_models_external_weights_must_come_with_it(files, tmp_path):
    files.add_feed("models", ["onnx"])
    (tmp_path / "saved").mkdir()
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save_model(onnx.load_from_string(onnx_model(tmp_path)), tmp_path / "saved/m.onnx", **options)
    saved = {f"net/{name}": content for name, content in tree(tmp_path / "saved").items()}
    files.turns_away("models", {"net/m.onnx": saved["net/m.onnx"]}, '"m.data", which did not come')
    files.turns_away("models", saved | {"m.data": b"\0other"}, "has the type binary")
    files.bring("models", saved)


def test_pack_never_puts_its_manifest_in_the_place_of_a_file(files):
    words = ["pack", "--feed", "f", "--sequence", "1", "--label", "PUBLIC", "--key", "partner", "--out", "out"]
    assert "and the manifest would both" in files.attempt(*words, files.write({"sha256": b"text"})).stderr
    assert "Thumbs.db is left out" in files.attempt(*words, files.write({"a": b"text", "Thumbs.db": b"x"})).stderr


def numpy_objects():
    saved = io.BytesIO()
    np.savez(saved, objects=np.array([{"a": 1}], dtype=object))
    return saved.getvalue()


def test_pickle_is_refused_in_any_wrapping_until_two_reviewers_waive_it(files):
    files.add_feed("models", ["safetensors", "zip", "tar", "text", "numpy", "binary"])
    value = {"weights": [0.5, 1.5], "kind": ValueError}
    pickled = pickle.dumps(value)
    wrappings = {f"protocol{number}": pickle.dumps(value, number) for number in range(6)}
    wrappings |= {module.__name__: module.compress(pickled) for module in [gzip, bz2, lzma, zlib]}
    wrappings |= {"torch": zipped({"archive/data.pkl": pickled, "archive/version": b"3\n"}), "npz": numpy_objects()}
    wrappings["nested"] = tarred({"inner.zip": zipped({"m.safetensors": pickled})}, "w:gz")
    request = files.bring("models", wrappings, "quarantined")
    refused = {finding["file"].split("/")[0] for finding in request["findings"] if finding["rule"] == "pickle"}
    assert refused == set(wrappings)

    request = files.turns_away("models", {"m.pkl": pickled}, "loading one runs whatever code it names")
    for reviewer in ["reviewer1", "reviewer2"]:
        files.run("waive", request["id"], "--rule", "pickle", "--reason", "our own", "--key", reviewer)
    assert files.run("show", request["id"])["state"] == "pending"


def test_rules_are_tried_on_the_vault_and_approval_puts_them_in_force(files):
    files.start().add_feed("rules", ["yara"], match="*.yar")
    rule = b'rule cards { strings: $a = "zq_card2" condition: $a }\n'
    broken = files.turns_away("rules", {"new.yar": rule + b"rule other { condition: $missing }\n"}, "$missing")
    assert broken["findings"][0]["line"] == 2

    # A rule file may quote what the rules in force look for.
    quoting = f'rule again {{ strings: $a = "{FORBIDDEN}" condition: $a }}'.encode()
    request = files.bring("rules", {"set.zip": zipped({"new.yar": rule, "old.yar": quoting})})
    trial = files.run("show", request["id"], "--key", "reviewer1")["file_set"]["rules"]["trial"]
    assert [(match["id"], match["rules"]) for match in trial["matching"]] == [("I-1", ["cards"])]
    assert files.run("show", request["id"], "--key", "partner")["file_set"]["rules"]["trial"] is None

    files.stage("10,north,zq_card2,before")
    files.approve(request)
    assert "cards" in messages(files.stage("11,north,zq_card2,after", state="quarantined"))
    files.change("retract", request["id"])
    files.stage("12,north,zq_card2,retracted")


def test_a_delivery_on_several_discs_is_joined_and_checked_whole(files):
    files.add_feed("models", ["safetensors"])
    whole = model(rows=250_000)

    def carry(content, state):
        discs = files.root.parent / f"discs{len(content)}"
        files.pack("models", [files.write({"m.safetensors": content}) / "m.safetensors"], "--out", discs, *DISC)
        *earlier, last = sorted(discs.iterdir())
        assert len(earlier) >= 2
        for disc in earlier:
            assert sum(map(len, tree(disc).values())) <= 1 << 20
            files.put(tree(disc))
            assert all(request["state"] == "checking" for request in files.run("ingest"))
        return files.receive(tree(last), state)

    request = files.approve(carry(whole, "pending"))
    assert files.fetched(request, "reviewer1") == {"m.safetensors": whole}
    assert "safetensors" in messages(carry(whole[:-4], "quarantined"))
    assert files.run("audit", "verify")["verified"]


DISC = ["--disc-size", "1MiB"]


def test_a_restored_site_has_its_files_and_evidence_names_them(files, tmp_path):
    files.add_feed("models", ["safetensors"], folder="models")
    request = files.approve(files.bring("models", {"m.safetensors": model()}))
    files.run("audit", "evidence", request["id"], "--out", tmp_path / "evidence", "--key", "auditor")
    assert hashlib.sha256(model()).hexdigest().encode() in b"".join(tree(tmp_path / "evidence").values())

    files.run("backup", tmp_path / "backup")
    assert files.run("restore", tmp_path / "backup", tmp_path / "again", "--key", "auditor")["audit"]["verified"]
    files.root = tmp_path / "again"
    files.run("ingest")
    assert tree(files.root / "models/latest") == {"m.safetensors": model()}
    files.run("rescan")
