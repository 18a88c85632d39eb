"""A site with feeds of files and a destination that takes files, and samples as their real makers write them."""

import io
import json
import shutil
import tarfile

import numpy as np
import safetensors.numpy
from partner_site import messages
from reader_site import ReaderSite


class FileSite(ReaderSite):
    def __init__(self, root):
        super().__init__(root)
        self.sequences = {}
        self.settings["destinations"]["journal"] = {"path": "outbox/journal", "label": "INTERNAL", "files": True}

    def add_feed(self, name, types, **settings):
        feed = {"kind": "files", "types": types, "label": "INTERNAL", "signers": ["partner"]} | settings
        self.settings["feeds"][name] = feed
        self.configure()
        return feed

    def write(self, files):
        folder = self.root.parent / "made"
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    def pack(self, feed, paths, *flags):
        self.sequences[feed] = self.sequences.get(feed, 0) + 1
        headers = ["--feed", feed, "--sequence", self.sequences[feed], "--label", "INTERNAL"]
        self.run("pack", *headers, "--key", "partner", *flags, *paths)

    def bring(self, feed, files, state="pending"):
        self.pack(feed, [self.write(files)], "--out", "inbox")
        return self.receive({}, state)

    def turns_away(self, feed, files, cause):
        request = self.bring(feed, files, "quarantined")
        assert cause in messages(request), messages(request)
        return request

    def fetched(self, request, person="ana"):
        out = self.root.parent / "fetched"
        shutil.rmtree(out, ignore_errors=True)
        self.run("fetch", request["id"], "--out", out, "--key", person)
        return tree(out)

    def submit(self, files, *words, state="pending", person="analyst"):
        folder = self.write(files)
        described = [f"--describe={name}=What {name} shows" for name in files]
        if "--revises" not in words:
            words = ["--to", "journal", "--purpose", "a paper", "--label", "INTERNAL", *words]
        paths = [folder / name for name in files]
        asked = self.run("submit", *paths, *described, *words, "--key", person, status=int(state == "quarantined"))
        assert asked["state"] == state, asked["findings"]
        return self.run("show", asked["id"], "--key", "reviewer1")


def tree(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tarred(files, mode="w"):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode=mode) as writer:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            writer.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def model(rows=4, **metadata):
    tensors = {"weight": np.arange(rows * 3, dtype="float32").reshape(rows, 3), "bias": np.ones(3, "float16")}
    return safetensors.numpy.save(tensors, metadata or None)


def chart(kind="png", **options):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4, 2.5))
    figure.subplots().bar(["north", "south", "east"], [120, 85, 140])
    image = io.BytesIO()
    figure.savefig(image, format=kind, **options)
    return image.getvalue()


def osv(id, ecosystem, name, fixed, modified="2024-01-11T15:20:48Z"):
    events = [{"introduced": "0"}, {"fixed": fixed}]
    affected = {"package": {"ecosystem": ecosystem, "name": name}, "ranges": [{"type": "ECOSYSTEM", "events": events}]}
    return json.dumps({"id": id, "modified": modified, "summary": "a fault", "affected": [affected]}).encode()
