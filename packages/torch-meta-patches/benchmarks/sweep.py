"""Run ``torch-meta`` on every model in transformers' auto classes: ``sweep.py [OPTION ...]``.

Each model has its default config. Options that the sweep does not know go to the command.
"""

import argparse
import collections
import re
import warnings

import torch
import transformers
from command import RefusedError, answer
from timing import timed
from transformers.models.auto import modeling_auto

TASKS = {
    "causal": ["CAUSAL_LM"],
    "masked": ["MASKED_LM"],
    "seq2seq": ["SEQ_TO_SEQ_CAUSAL_LM"],
    "image-text": ["IMAGE_TEXT_TO_TEXT"],
    "image": ["IMAGE_CLASSIFICATION"],
    "speech": ["SPEECH_SEQ_2_SEQ", "CTC", "AUDIO_CLASSIFICATION"],
}
RAN, UNBUILDABLE = "ran", "transformers cannot build it"


def models() -> list[tuple[str, str, str]]:
    """The task, the model type and the class."""
    found = []
    for task, heads in TASKS.items():
        for head in heads:
            mapping = getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES")
            for model_type, names in mapping.items():
                found.append((task, model_type, names if isinstance(names, str) else names[0]))
    return found


def transformers_builds(model_type: str, name: str) -> bool:
    """Some default configs are incomplete, and some models need another library."""
    try:
        with warnings.catch_warnings(action="ignore"), torch.device("meta"):
            getattr(transformers, name)._from_config(transformers.AutoConfig.for_model(model_type))
    except Exception:
        return False
    return True


def outcome(model_type: str, name: str, *options: str) -> str:
    try:
        answer({"model_type": model_type, "architectures": [name]}, *options)
    except RefusedError as error:
        if not transformers_builds(model_type, name):
            return UNBUILDABLE
        return str(error).partition("torch-meta: error: ")[2].splitlines()[0]
    return RAN


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", help="a regular expression for 'TASK TYPE CLASS'")
    arguments, options = parser.parse_known_args()
    outcomes: dict[tuple[str, str], str] = {}
    counts = collections.defaultdict(collections.Counter)
    for task, model_type, name in models():
        if not re.search(arguments.only, f"{task} {model_type} {name}"):
            continue
        if (model_type, name) not in outcomes:
            result, seconds = timed(outcome, model_type, name, *options)
            outcomes[model_type, name] = result
            print(f"{task} {model_type} {name} ({seconds:.1f} s): {result}")
        counts[task][outcomes[model_type, name]] += 1
    counts["all, each once"] = collections.Counter(outcomes.values())
    print("\n| Task | Models | transformers builds | Ran | Share |\n|---|--:|--:|--:|--:|")
    for task, count in counts.items():
        built = count.total() - count[UNBUILDABLE]
        share = count[RAN] / max(built, 1)
        print(f"| {task} | {count.total()} | {built} | {count[RAN]} | {share:.1%} |")


if __name__ == "__main__":
    main()
