"""Each input gets the outputs that transformers gives it alone, however the checkpoint sets up padding."""

import random

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSequenceClassification, TokenizersBackend

from tests.encoders import embedding, test_classifier, test_reranker

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>"]
WORDS = [*SPECIAL, *"abcdefgh", "Hi", "Trains", "A", "the", "to"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 8}
SHAPES = {
    **dict.fromkeys(["llama", "qwen3", "gemma3_text"], DECODER),
    "gpt2": SIZES,  # its positions are absolute
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_head": 8, "d_inner": 24},  # reads the last column
    "convbert": SIZES | {"embedding_size": 16, "intermediate_size": 24},  # it convolves over the padding
    "bart": {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 2},
}
# The architecture, the config's `pad_token_id`, the tokenizer's, and a router's runtime.
CASES = [
    ("llama", 0, 2, "onnx"),
    ("llama", None, None, "onnx"),
    ("llama", -1, 3, "eager"),
    ("qwen3", 2, 2, "eager"),
    ("qwen3", None, 2, "eager"),
    ("gemma3_text", 3, None, "eager"),
    ("gpt2", None, 2, "eager"),
    ("gpt2", 2, 3, "onnx"),
]
CONVBERT = ("convbert", 3, 3, "auto")
READ_PADDING = [CONVBERT, ("xlnet", 3, 3, "auto"), ("bart", 3, 3, "auto")]


class Checkpoint:
    """A random classifier, with seeded tokenizer settings and texts that hold special tokens too."""

    def __init__(self, folder, case, labels):
        architecture, config_pad, tokenizer_pad, self.runtime = case
        rng = random.Random(str((case, labels)))
        backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        end = " </s>" if architecture == "bart" or rng.random() < 0.5 else ""
        backend.post_processor = processors.TemplateProcessing(
            f"<s> $A{end}", f"<s> $A $B{end}", [("<s>", 1), ("</s>", 2)]
        )
        self.tokenizer = TokenizersBackend(
            tokenizer_object=backend,
            eos_token="</s>",
            pad_token=tokenizer_pad and SPECIAL[tokenizer_pad],
            padding_side=rng.choice(["left", "right"]),
            model_max_length=64,
        )
        tokens = {"vocab_size": len(WORDS), "pad_token_id": config_pad, "bos_token_id": 1, "eos_token_id": 2}
        config = AutoConfig.for_model(
            architecture,
            num_labels=labels,
            initializer_range=0.3,
            init_std=0.3,
            **SHAPES[architecture] | tokens,
        )
        torch.manual_seed(0)
        self.model = AutoModelForSequenceClassification.from_config(config).eval()
        self.model.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
        self.texts = [" ".join(rng.choices(WORDS, k=rng.randint(1, 30))) for _ in range(6)]
        self.texts += [f"a b {token}" for token in SPECIAL]

    @torch.inference_mode()
    def logits(self, *first):
        rows = (self.tokenizer(*first, text, return_tensors="pt")["input_ids"] for text in self.texts)
        return torch.cat([self.model(ids).logits for ids in rows])


@pytest.mark.parametrize("case", CASES + READ_PADDING, ids=str)
def test_a_router(tmp_path, case):
    saved = Checkpoint(tmp_path, case, labels=3)
    router = test_classifier.load(tmp_path, runtime=saved.runtime, buckets=[16, 64])
    assert (router.info.runtime, router.info.warnings) == (saved.runtime.replace("auto", "eager"), ())
    result, logits = test_classifier.classify(router, saved.texts), saved.logits()
    np.testing.assert_allclose(result.logits, logits, atol=1e-4)
    np.testing.assert_allclose(result.probs, logits.softmax(dim=1), atol=1e-4)


@pytest.mark.parametrize("case", CASES[1:] + READ_PADDING, ids=str)
def test_a_reranker(tmp_path, case):
    saved = Checkpoint(tmp_path, case, labels=1)
    fallback = "unbatched" if case in READ_PADDING else "padded"
    runtimes = {"eager": fallback} | ({"auto": "packed"} if SHAPES[case[0]] is DECODER else {})
    for runtime, expected in runtimes.items():
        reranker = test_reranker.load(tmp_path, runtime=runtime)
        assert reranker.info.runtime == expected
        [scores] = reranker.encode([test_reranker.ask(saved.texts, "c d")])
        np.testing.assert_allclose(scores.logits, saved.logits("c d")[:, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("case", "mode"),
    [(CASES[1], "lasttoken"), (CASES[3], "lasttoken"), (CASES[6], "weightedmean"), (CONVBERT, "mean")],
    ids=str,
)
def test_an_embedder(tmp_path, case, mode):
    saved = Checkpoint(tmp_path, case, labels=1)
    oracle = SentenceTransformer(modules=[Transformer(str(tmp_path)), Pooling(16, mode)], device="cpu")
    oracle.save(str(folder := tmp_path / "embedder"), create_model_card=False)
    oracle.tokenizer.pad_token, oracle.tokenizer.padding_side = "</s>", "right"
    for runtime in ("auto", "eager"):
        vectors = embedding.embed(
            embedding.load(folder, runtime=runtime), saved.texts, normalize=False
        ).vectors
        np.testing.assert_allclose(vectors, oracle.encode(saved.texts, batch_size=1), atol=1e-4)
