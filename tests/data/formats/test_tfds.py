import io
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

import transformer_jax as tj
from tests import tiny
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.sources import DOCUMENTS, PAIRS, read_all
from transformer_jax.demo.grammar import sentence_pairs

SENTENCES = sentence_pairs(60)


class TinyPairs(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    features = tfds.features.Translation(languages=("de", "en"))
    examples = tuple({"en": en, "de": de} for en, de in SENTENCES)

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=self.features)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield from enumerate(self.examples)


class TinyText(TinyPairs):
    features = tfds.features.FeaturesDict({"text": tfds.features.Text()})
    examples = tuple({"text": de} for _, de in SENTENCES)


def png(grey):
    Image.new("L", (4, 4), grey).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class TinyPictures(TinyPairs):
    features = tfds.features.FeaturesDict(
        {
            "image": tfds.features.Image(shape=(4, 4, 1)),
            "label": tfds.features.ClassLabel(names=["dark", "light"]),
        }
    )
    examples = tuple({"image": png(20 * n), "label": n // 6} for n in range(12))


@pytest.fixture(scope="module", autouse=True)
def data_sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfds")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
        patch.setenv("TFDS_DATA_DIR", str(folder))
        for builder in (TinyPairs, TinyText, TinyPictures):
            builder(data_dir=folder, file_format="array_record").download_and_prepare()
        yield


def test_pictures_come_with_their_labels():
    settings = {"data.train": "tfds:tiny_pictures:train", "data.augment": "none", "train.epochs": 1}
    experiment = tj.prepare("image-classification", settings)
    (batch,) = experiment.batches()
    assert (experiment.task.labels, batch["pixels"].shape) == (["dark", "light"], (11, 32, 32, 3))
    assert np.array_equal(batch["pixels"][:, 0, 0, 0] >= 120, batch["targets"])


def test_both_kinds_of_record_are_read_without_tensorflow():
    pairs = read_all("tfds:tiny_pairs:train", DataConfig(columns="en,de"), PAIRS)
    assert sorted(pairs) == sorted(SENTENCES)
    documents = read_all("tfds:tiny_text:1.0.0:train", DataConfig(), DOCUMENTS)
    assert sorted(documents) == sorted((de,) for _, de in SENTENCES)
    assert len(read_all("tfds:tiny_text:train[:10]", DataConfig(), DOCUMENTS)) == 10
    assert "tensorflow" not in sys.modules


@pytest.mark.parametrize(
    ("preset", "data"),
    [
        ("wmt14", {"data.train": "tfds:tiny_pairs:train"}),
        ("lm1b", {"data.train": "tfds:tiny_text:train"}),
    ],
)
def test_the_presets_train_on_a_data_set(tmp_path, preset, data):
    run = tj.train(preset, tmp_path, tiny.SETTINGS | data | {"optimizer.warmup": 1})
    assert run.metrics[-1]["loss"] < run.metrics[0]["loss"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            "tfds:wmt14_translate/de-en:train",
            "tfds build wmt14_translate/de-en --file_format=array_r",
        ),
        ("tfds:tiny_pairs:test", "no split 'test'. It has: train"),
        ("tfds:tiny_pairs", "names no split"),
        ("tfds:tiny_pairs:train", "data.columns"),
    ],
)
def test_a_mistake_gets_its_fix(spec, message):
    with pytest.raises(tj.UserError, match=message):
        read_all(spec, DataConfig(), PAIRS)
