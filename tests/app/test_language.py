import pytest
import torch
from hydra.utils import instantiate
from pytest import approx

from tests.callbacks.toys import trainer

pytest.importorskip("transformers")


def test_a_fine_tuned_language_model_matches_a_direct_computation(config):
    composed = config("experiment=language", "data.max_tokens=32")
    model, data = instantiate(composed.model), instantiate(composed.data)
    run = trainer(
        instantiate(composed.callbacks.metrics), limit_train_batches=2, limit_val_batches=0
    )
    run.fit(model, datamodule=data)
    (result,) = run.test(model, datamodule=data)

    hits, surprises, padding = [], [], 0
    with torch.no_grad():
        for batch in data.test_dataloader():
            logits = (
                model.eval().net(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
            )
            kept = batch["labels"][:, 1:] != -100
            logits, labels = logits[:, :-1][kept].double(), batch["labels"][:, 1:][kept]
            hits.append(logits.argmax(1) == labels)
            surprises.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none"))
            padding += (~kept).sum()
    loss = torch.cat(surprises).mean()
    want = {"loss": loss, "accuracy": torch.cat(hits).double().mean(), "perplexity": loss.exp()}
    assert padding
    assert result == approx({f"test/{k}": v.item() for k, v in want.items()}, rel=1e-4)
