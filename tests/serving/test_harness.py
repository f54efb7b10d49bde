"""lm-evaluation-harness's command line, on a bundle and on its source through the harness's own `hf` model."""

import json
import math
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import yaml

from moeforge.gates.budget import DEFAULT_BUDGETS
from tests.serving.offline import ran_offline

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(not find_spec("lm_eval"), reason="needs the lm-eval extra")]

QUESTIONS = [
    ("Water turns to ice when it is", ["cooled far enough", "stirred quickly", "poured out"]),
    ("The organ that pumps blood is the", ["heart", "liver", "kneecap"]),
    ("A week has", ["seven days", "nine days", "forty hours"]),
    ("Bees gather nectar in order to make", ["honey", "thread", "vinegar"]),
    ("To cross a river dry, a walker looks for a", ["bridge", "ladder", "candle"]),
    ("Il pleut, alors je prends mon", ["parapluie", "fromage", "écureuil"]),
    ("Half of eighteen is", ["nine", "six", "thirty-six"]),
    ("The lamp was lit at dusk. " * 30 + "It was put out at", ["dawn", "spoon", "purple"]),
]
TASKS = {
    "pick": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
    "read": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False},
    },
}


def evaluate(folder, model, arguments, *flags):
    """Each task's responses, in order."""
    data, output = folder / "questions.jsonl", folder / f"{model}{len(flags)}"
    data.write_text("".join(json.dumps({"question": text, "choices": choices}) + "\n" for text, choices in QUESTIONS))
    for name, task in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "doc_to_text": "question"} | source | task))
    command = [sys.executable, "-m", "moeforge.serving.harness", "run", "--model", model, "--model_args", arguments]
    command += ["--tasks", *(folder / f"{name}.yaml" for name in TASKS), "--device", "cpu"]
    subprocess.run([*command, "--log_samples", "--output_path", output, *flags], check=True)
    files = {name: next(output.rglob(f"samples_{name}_*")).read_bytes().splitlines() for name in TASKS}
    return {
        name: [each for line in lines for each in json.loads(line)["filtered_resps"]] for name, lines in files.items()
    }


@pytest.mark.parametrize("flags", [[], ["--apply_chat_template"]], ids=["plain", "chat"])
def test_a_float32_bundle_gives_the_responses_of_the_hf_model(flags, request, tmp_path):
    if ran_offline(request, HF_HUB_OFFLINE="1", HF_DATASETS_CACHE=str(tmp_path)):
        return
    olmoe = request.getfixturevalue("olmoe")
    ours = evaluate(tmp_path, "moeforge", f"bundle={olmoe.bundle},threads=1", *flags)
    theirs = evaluate(tmp_path, "hf", f"pretrained={olmoe.source},dtype=float32", *flags)

    # The gate bounds the ratio of perplexities, which is the mean difference for each token. These are whole sums.
    bound = math.log(DEFAULT_BUDGETS["fp32"].max_perplexity_ratio)
    sums = [np.array([pair[0] for pair in each["pick"]] + each["read"], float) for each in (ours, theirs)]
    print(f"Largest difference of {len(sums[0])} log-likelihoods: {np.abs(sums[0] - sums[1]).max():.2g}")
    np.testing.assert_allclose(*sums, atol=bound, rtol=0)
    assert [pair[1] for pair in ours["pick"]] == [pair[1] for pair in theirs["pick"]]
    assert ours["write"] == theirs["write"]
