import io
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from benchmarks.random_checkpoint import OLMOE
from moeforge.runtime import Engine
from tests.tiny_models import save, tiny_model

NATIVE = Path(__file__).parents[1] / "data" / "mistral"


def test_a_build_ends_with_its_figures_and_a_command_that_works(moeforge, tmp_path):
    bundle = tmp_path / "my [red] bundle"
    result = moeforge("build", save(tiny_model("llama"), tmp_path / "source"), "--output", bundle, "--target", "cpu")

    rows = dict(line.split(maxsplit=1) for line in result.stdout.splitlines())
    assert rows["Gate"].startswith("passed, but quality not judged: mean KL")
    printed = moeforge(*shlex.split(rows["Next"])[1:]).stdout
    assert printed.split() == list(map(str, Engine.load(bundle).generate([[1, 2, 3]], max_new_tokens=256)[0].token_ids))


def test_run_takes_its_prompt_from_an_option_or_standard_input(olmoe, engine, moeforge, monkeypatch):
    expected = engine.generate(["a\nb"], max_new_tokens=9, temperature=1, seed=4)[0].text + "\n"
    options = ["--max-new-tokens", 9, "--temperature", 1, "--seed", 4]
    assert moeforge("run", olmoe.bundle, "--prompt", "a\nb", *options).stdout == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("a\r\nb".encode("utf-8-sig"))))
    assert moeforge("run", olmoe.bundle, *options).stdout == expected


def test_a_chat_on_a_terminal_remembers_its_turns(olmoe, engine, moeforge, monkeypatch):
    messages = []
    for question in ("Hello", "And then?"):
        messages.append({"role": "user", "content": question})
        answer = engine.generate([engine.chat_prompt(messages)], max_new_tokens=6)[0].text
        messages.append({"role": "assistant", "content": answer})
    terminal = io.TextIOWrapper(io.BytesIO(b"Hello\n\nAnd then?\n"))
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", terminal)

    result = moeforge("run", olmoe.bundle, "--chat", "--max-new-tokens", 6)

    assert result.stdout == f"{messages[1]['content']}\n{messages[3]['content']}\n"


def test_inspect_predicts_a_bundles_size_from_the_config(olmoe, moeforge):
    model, bundle = (json.loads(moeforge("inspect", name, "--json").stdout) for name in (olmoe.source, olmoe.bundle))
    assert model["total_parameters"] == olmoe.model.num_parameters()
    (need,) = (need for need in model["needs"] if need["precision"] == "fp32")
    assert need["disk_bytes"] == pytest.approx(bundle["bytes"], rel=0.3)


def test_inspect_needs_no_weights(moeforge, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(OLMOE | {"num_hidden_layers": 16}))
    assert "6.92 B in all, 1.18 B read for each token" in moeforge("inspect", tmp_path).stdout


def test_bench_gives_a_rate_for_each_case(olmoe, moeforge):
    rates = json.loads(moeforge("bench", olmoe.bundle, "--json", "--threads", 1).stdout)
    assert list(rates) == ["prefill of 512 tokens", "decode", "decode of 4 rows"]
    assert all(0 < rate["lowest"] <= rate["median"] <= rate["highest"] for rate in rates.values())


def test_convert_takes_the_flags_of_transformers_script(moeforge, tmp_path):
    flags = ["--input_dir", NATIVE / "moe_stacked", "--output_dir", tmp_path / "hf", "--model_size", "7B"]
    assert moeforge("convert", *flags, "--safe_serialization", "False").returncode == 0
    assert not list((tmp_path / "hf").glob("*.safetensors"))
    assert moeforge("convert", "--input-dir", NATIVE / "moe", "--output-dir", tmp_path / "hf").returncode == 0
    assert not list((tmp_path / "hf").glob("*.bin"))
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "hf").config.model_type == "mixtral"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["build", "olmo"], 'Did you mean "olmoe"?'),
        (["build", "./no/such/folder"], "is not a folder"),
        (["build", "{source}", "--target", "sm0"], '"sm0"'),
        (["build", "{source}", "--target", "cpu", "--precision", "bf16"], 'no precision "bf16"'),
        (["build", "{source}", "--max-batch", "0"], "--max-batch must be"),
        (["build", "{source}", "--target", "cpu", "--output", "{source}"], "no part of an earlier bundle"),
        (["run", "{source}", "--prompt", "a"], "is not a bundle"),
        (["run", "{bundle}", "--prompt", "a" * 700], "701 tokens, but this bundle's context holds 640"),
        (["gate", "{bundle}", "--text", "missing.txt"], "missing.txt"),
        (["gate", "{bundle}", "--baseline", "{source}/config.json"], "not a gate report"),
        (["convert", "--input-dir", "missing", "--output-dir", "out"], "missing is not a folder"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_input_gets_one_message_and_exit_2(arguments, message, olmoe, moeforge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = moeforge(*(argument.format(source=olmoe.source, bundle=olmoe.bundle) for argument in arguments))
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (2, "")
    assert message in line
    assert not list(tmp_path.iterdir())


def test_help_imports_nothing_heavy():
    script = "import sys, moeforge.pipeline.cli; assert not {'numpy', 'torch', 'huggingface_hub'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_serve_shares_prefixes_only_when_asked(olmoe, moeforge, monkeypatch):
    given = []
    monkeypatch.setattr("moeforge.serving.server.serve", lambda engine, listener, options, _: given.append(options))
    for flags in ([], ["--share-prefixes"]):
        assert moeforge("serve", olmoe.bundle, "--port", 0, *flags).returncode == 0
    assert [options.share_prefixes for options in given] == [False, True]
