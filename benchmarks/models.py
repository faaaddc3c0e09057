"""`compare_models` on pretrained models: planted faults, harmless rewrites, ports, and its time.

Arguments choose parts by a piece of their name, such as `smollm2/theta`, `time` or `resnet`.
"""

import sys
import time
from functools import cache

import torch
import transformers as hf

from benchmarks.harness import show
from benchmarks.ports import others, rewrites
from benchmarks.ports.llama import Llama
from benchmarks.ports.rewrites import rewritten, twin
from parity_cli.capture import compare_models

FAMILIES = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M", rewrites.LLAMA_FAULTS, rewrites.LLAMA_REWRITES),
    "distilgpt2": ("distilbert/distilgpt2", rewrites.GPT2_FAULTS, rewrites.GPT2_REWRITES),
}
TEXT = (
    "The ferry left the harbour before dawn, and by noon the island had risen out of the haze. "
    "Its lighthouse was built in 1874 from granite that was cut on the mainland. "
    "Nobody has lived there since the lamp was automated, though seals come every winter. "
    "To multiply two matrices, take each row of the first and each column of the second, "
    "multiply them element by element, and add up the products. "
    "The result has as many rows as the first and as many columns as the second. "
    "def mean(values): return sum(values) / len(values)  # fails on an empty list. "
    "Bread needs only flour, water, salt and time, and of these time matters the most."
)


@cache
def load(source):
    tokens = hf.AutoTokenizer.from_pretrained(source)(TEXT, return_tensors="pt").input_ids
    model = hf.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return model, tokens[0, :128].view(2, 64)


def blamed(report):
    return {found.name for found in report.findings}


def planted(source, faults, harmless):
    """Whether each fault is blamed on its module, its cause, and what else was blamed.

    Faults lie on top of all the rewrites. Those in different modules share a run.
    """
    model, tokens = load(source)
    layers, left, results, strays = model.config.num_hidden_layers, dict(faults), {}, set()
    while left:
        candidate, where = rewritten(model, harmless.values()), {}
        for at, (name, change) in enumerate(list(left.items())):
            layer = (1 + at * max(layers // len(faults), 1)) % layers
            if change.module.replace("*", str(layer)) not in where.values():
                where[name] = left.pop(name).plant(candidate, layer)
        report = compare_models(model, candidate, tokens)
        causes = {cause.name: cause.code for cause in report.causes}
        results |= {name: (at in blamed(report), causes.get(at)) for name, at in where.items()}
        strays |= blamed(report) - set(where.values())
    return results, strays


def faults_of(family, chosen):
    source, faults, harmless = FAMILIES[family]
    faults = {name: change for name, change in faults.items() if chosen(f"{family}/{name}")}
    if not faults:
        return
    results, strays = planted(source, faults, harmless)
    for name, (found, cause) in results.items():
        show(f"{family}/{name}", f"{'in its module' if found else 'MISSED'}, cause {cause}")
    show(f"{family}: faults found", sum(x for x, _ in results.values()), at_least=len(faults))
    show(f"{family}: other modules blamed {sorted(strays)}", len(strays), at_most=0)


def verdict(label, report, faulty=()):
    rows = report.check("models").tensors
    worst = max((row.over_limit for row in rows), default=0)
    wrong = len(blamed(report) ^ set(faulty))
    show(
        f"{label}: {report.verdict}, worst {worst:.2g}× the limit; wrong findings", wrong, at_most=0
    )
    return report


def rewrites_of(family):
    source, _, harmless = FAMILIES[family]
    model, tokens = load(source)
    candidate = rewritten(model, harmless.values())
    verdict(f"{family}: {len(harmless)} rewrites", compare_models(model, candidate, tokens))


def compiled():
    model, tokens = load(FAMILIES["distilgpt2"][0])
    candidate = twin(model)
    for block in candidate.transformer.h:
        block.mlp.compile()
    verdict("distilgpt2: compiled", compare_models(model, candidate, tokens))


def separate_llama():
    model, tokens = load(FAMILIES["smollm2"][0])
    report = verdict("separate Llama", compare_models(model, Llama(model), tokens))
    found = report.check("models").data
    fused = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "model")
    lone = [name for name in found["unpaired"] if not name.endswith(fused)]
    show(
        f"separate Llama: {len(found['pairs'])} pairs; unpaired, unless fused", len(lone), at_most=0
    )
    show("separate Llama: share of gradients", found["share_of_gradients"], at_least=1)


def resnet():
    model = hf.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    images = torch.randn(2, 3, 96, 96, generator=torch.Generator().manual_seed(0))
    verdict("ResNet-50, folded", compare_models(model, others.folded(model), images))
    # Deeper variances are in the hundreds, and there this epsilon changes less than the limit.
    candidate, path = twin(model), "resnet.embedder.embedder.normalization"
    candidate.get_submodule(path).eps = 1e-3
    verdict("ResNet-50, another epsilon", compare_models(model, candidate, images), [path])


def experts():
    baseline, x = others.mixture(*[others.Experts] * 4), torch.randn(256, 32)
    sorting = [others.SortingExperts] * 4
    verdict("experts with a tie", compare_models(baseline, others.mixture(*sorting), x))
    wrong = others.mixture(*sorting[:3], others.UnnormalisedExperts)
    verdict("experts, not normalised", compare_models(baseline, wrong, x), ["8"])


def cpu_seconds(work):
    started = time.process_time()
    return work(), time.process_time() - started


def timing():
    model, tokens = load(FAMILIES["smollm2"][0])
    step = min(cpu_seconds(lambda: model(tokens).logits.sum().backward())[1] for _ in range(3))
    model.zero_grad()
    show("CPU seconds of a float32 forward and backward pass", step)
    candidate = rewritten(model, rewrites.LLAMA_REWRITES.values())
    for label in ("float32", "float32 with a fault", "bfloat16"):
        if label == "bfloat16":
            model = twin(model).bfloat16()
            candidate = twin(model)
            for at, change in enumerate(rewrites.LLAMA_IMPRECISIONS.values()):
                change.plant(candidate, 5 + 5 * at)
        faulty = [rewrites.LLAMA_FAULTS["theta+1%"].plant(candidate, 9)] if "fault" in label else []
        report, seconds = cpu_seconds(lambda m=model, c=candidate: compare_models(m, c, tokens))
        verdict(f"smollm2, {label}", report, faulty)
        show(f"{label}: time, in such passes", seconds / step, at_most=20)
    print(*report.check("precision").notes, sep="\n")


def main():
    def chosen(name):
        return any(word in name for word in sys.argv[1:] or [""])

    torch.set_num_threads(1)
    hf.logging.disable_progress_bar()
    for family in FAMILIES:
        faults_of(family, chosen)
    parts = {
        "distilgpt2/rewrites": lambda: rewrites_of("distilgpt2"),
        "compiled": compiled,
        "separate-llama": separate_llama,
        "resnet": resnet,
        "experts": experts,
        "time": timing,
    }
    for name in filter(chosen, parts):
        parts[name]()


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        print(f"stopped, since a model cannot be fetched from the hub: {error}")
