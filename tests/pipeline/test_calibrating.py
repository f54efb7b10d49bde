import json
import shlex
from dataclasses import replace

import numpy as np
import pytest
import torch

from moeforge.engines.unpack import stored_weights
from moeforge.gates.texts import probe_texts
from moeforge.pipeline import build, calibrating
from moeforge.pipeline.calibration_text import USED, read_calibration_text
from moeforge.runtime.bundle import open_bundle
from moeforge.runtime.compatibility import rebuild_command
from moeforge.runtime.manifest import read_manifest
from tests.tiny_models import save, tiny_model

DOWN = "layers.1.mlp.experts.down_proj"


def words(seed, count=600):
    random = np.random.default_rng(seed)
    return " ".join("".join(random.choice(list("abcdéя山"), 5)) for _ in range(count))


def written(file, text, encoding="utf-8"):
    file.write_bytes(text.encode(encoding))
    return file


def down(bundle):
    return stored_weights(bundle)[DOWN].read(slice(0, 512))


@pytest.fixture(scope="module")
def calibrated(olmoe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    text = written(folder / "text.txt", words(0))
    budget = written(folder / "my budget.toml", "[int4]\nmax_mean_kl = 0.5")
    options = {"precision": "int4", "calibration_text": text, "budget": budget}
    return build(olmoe.source, output=folder / "cpu", target="cpu", **options), text


def test_the_printed_command_builds_the_same_bundle_from_any_folder(calibrated, moeforge, tmp_path, monkeypatch):
    bundle = open_bundle(calibrated[0])
    monkeypatch.chdir(tmp_path)
    result = moeforge(*shlex.split(rebuild_command(bundle, "cpu", "int4"))[1:])
    assert (result.returncode, result.stderr) == (0, "")  # it found nothing to do
    assert "--calibration-text" not in rebuild_command(bundle, "auto")

    gate = {name: value for name, value in bundle.manifest.gate.items() if name != "files_given"}
    without_paths = replace(bundle, manifest=replace(bundle.manifest, gate=gate))
    assert "--calibration-text FILE --budget FILE" in rebuild_command(without_paths, "cpu")


def test_one_calibration_serves_every_target(olmoe, calibrated, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrating, "round_experts", None)
    bundle, text = calibrated
    other = build(olmoe.source, output=tmp_path / "gpu", target="sm89", precision="int4", calibration_text=text)
    assert torch.equal(down(other), down(bundle))


def test_without_a_text_the_model_writes_its_own_and_needs_no_cache(olmoe, calibrated, tmp_path, monkeypatch):
    monkeypatch.setenv("MOEFORGE_CACHE", str(written(tmp_path / "a file", "")))
    own = build(olmoe.source, output=tmp_path / "own", target="cpu", precision="int4")
    assert read_manifest(own).recipe != read_manifest(calibrated[0]).recipe
    assert not torch.equal(down(own), down(calibrated[0]))


def test_a_gate_refuses_the_calibration_text_however_it_is_wrapped(calibrated, tmp_path, moeforge):
    mixed = f"{words(1, 100)}\r\n{words(0)[1003:1600]}".replace("a ", "a\r\n")
    refused = moeforge("gate", calibrated[0], "--text", written(tmp_path / "mixed.txt", mixed))
    assert refused.returncode == 2
    assert "mixed.txt overlaps the text that this bundle was calibrated on" in refused.stderr
    assert moeforge("gate", calibrated[0], "--text", written(tmp_path / "new.txt", words(1, 50))).returncode == 0
    assert words(0)[:5].encode() not in (calibrated[0] / "calibration.json").read_bytes()


@pytest.mark.parametrize(
    ("name", "text", "precision", "message"),
    [
        ("text.txt", "Some text.", "int8", "for --precision int4 only"),
        ("text.txt", " \n", "int4", "is empty"),
        ("text.jsonl", json.dumps({"text": ""}), "int4", "has no text in it"),
        ("text.txt", probe_texts()[0].plain, "int4", "of the text that the gate measures"),
    ],
    ids=["int8", "empty", "empty record", "probe"],
)
def test_a_text_that_cannot_serve_is_refused(name, text, precision, message, olmoe, tmp_path, moeforge):
    options = ("--precision", precision, "--calibration-text", written(tmp_path / name, text))
    refused = moeforge("build", olmoe.source, "--output", tmp_path / "bundle", *options)
    assert refused.returncode == 2
    assert message in refused.stderr


def test_a_long_text_is_sampled_from_end_to_end_however_it_was_saved(tmp_path):
    text = "".join(f"line {number}\n" for number in range(300_000))
    pieces = read_calibration_text(written(tmp_path / "text.txt", text))
    assert pieces == read_calibration_text(written(tmp_path / "text.txt", text.replace("\n", "\r\n"), "utf-8-sig"))
    assert sum(len(piece.plain) for piece in pieces) == USED
    assert "line 29" in pieces[-1].plain


@pytest.mark.parametrize("target", ["cpu", "sm89", "cuda", "triton"])
def test_every_target_stores_the_calibrated_weights_and_a_sensitive_layer_at_8_bits(target, tmp_path, monkeypatch):
    monkeypatch.setattr(calibrating, "sensitive_layers", lambda *_: [1])
    rounded, real = [], calibrating.rounded_weight
    monkeypatch.setattr(calibrating, "rounded_weight", lambda *parts: rounded.append(real(*parts)) or rounded[-1])
    model = tiny_model("mixtral", seed=7, intermediate_size=64)
    source = save(model, tmp_path / "source")
    weights = stored_weights(build(source, output=tmp_path / "bundle", target=target, precision="int4"))
    first = weights[DOWN.replace("1", "0")]
    assert (first.bits, weights[DOWN].bits) == (4, 8)
    assert torch.equal(first.read(slice(0, 512)), torch.cat(list(rounded[1].pieces())))
