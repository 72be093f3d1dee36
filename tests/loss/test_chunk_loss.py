"""`chunk_loss` against each model's own loss and gradients."""

from language_models import MODELS, batch, build, loss_and_gradients
from ranks import on_ranks
from training import compare, make_mesh

from hsdp_runtime import stats


def with_own_head(model):
    """Units as a large model gets them: the head has its own, together with a tied embedding."""
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    ends = [(embedding, head)] if head.weight is embedding.weight else [embedding, head]
    return [
        *ends,
        *(each for each in model.modules() if type(each).__name__.endswith(("DecoderLayer", "2Block"))),
    ]


@on_ranks(2, backend_timeout=30)
def test_architectures_have_their_own_loss_and_gradients():
    mesh = make_mesh()
    for name in MODELS:

        def loop(t, name=name):
            model, rows = build(name), []
            head = model.get_output_embeddings()
            head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
            result = loss_and_gradients(t, model, units=with_own_head(model))
            if t.sharded:
                assert max(rows) <= 3 and sum(rows) <= batch()["labels"].numel()
                (unit,) = (unit for each, unit in stats(model).units.items() if "lm_head" in each)
                assert (unit.gathers, unit.reductions) == (1, 1)
            return {name: result}

        compare(loop, mesh, [3], atol=1e-5)
