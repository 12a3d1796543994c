"""Work that depends only on weights gives the same results whenever it is done."""

import pytest
import torch
from compiler import test_passes
from compiler.harness import assert_as_good_as_eager, compiled
from safetensors.torch import load_file, save_file

from buildtool import Error, load


@pytest.mark.parametrize(("target", "folding"), [("cpu", "load"), ("cpu", "off"), ("sm_90", "load")])
def test_folding_later_changes_no_result(target, folding):
    (model, graph), inputs = test_passes.captured(), test_passes.tokens(2, 9)
    options = {"target": target, "points": [{"batch": 1, "seq": 16}]}
    with compiled(graph, **options) as usual:
        expected = usual(*inputs)
    with compiled(graph, folding=folding, **options) as library:
        found = library(*inputs)
    assert_as_good_as_eager(found, model, inputs, "fp32")
    assert torch.equal(found[0], expected[0]) if folding == "load" else len(library.kinds) > len(usual.kinds)


@pytest.mark.parametrize("folding", ["load", "off"])
def test_updated_weights_are_folded_too_and_a_misfit_changes_nothing(project, folding):
    project.set(constant_folding=folding)
    model, other = project.load(), project.eager()
    other.first.weight.normal_()
    save_file(other.state_dict(), "other.safetensors")
    archive = project.package("model.weights=other.safetensors", output="other") / "tiny.weights.safetensors"
    assert torch.equal(load_file(archive)["first.weight"], other.first.weight)
    misfit = project.package("constant_folding=build", output="misfit")
    with pytest.raises(Error, match="another"):
        model.update_weights(misfit / archive.name)
    project.assert_matches_eager(model)
    model.update_weights(archive)
    project.assert_matches_eager(model, other)
    project.assert_matches_eager(load(misfit))
