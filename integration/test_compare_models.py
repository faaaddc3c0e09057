from benchmarks import models
from benchmarks.ports.llama import Llama
from parity_cli.capture import compare_models


def test_faults_on_top_of_rewrites_of_distilgpt2(pretrained):
    repository, faults, harmless = models.FAMILIES["distilgpt2"]
    results, strays = models.planted(pretrained(repository), faults, harmless)
    assert results == {name: (True, change.cause) for name, change in faults.items()}
    assert not strays


def test_a_separately_written_smollm2(pretrained):
    model, tokens = models.load(pretrained(models.FAMILIES["smollm2"][0]))
    port = Llama(model)
    port.stack[7].mixer.out.register_forward_hook(lambda module, given, result: result * 1.0001)
    report = compare_models(model, port, tokens)
    assert models.blamed(report) == {"model.layers.7.self_attn.o_proj"}
    assert report.check("models").data["share_of_gradients"] == 1
